"""What a command would cost, scaled up from a few steps timed on the workers that it would use."""
