"""The architecture search. Its strategies see genes and accuracies, never a tensor."""
