"""How a data set was read, without any training."""
