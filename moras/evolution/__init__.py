"""The search itself. It sees genes and accuracies, never a tensor."""
