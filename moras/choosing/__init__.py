"""How each setting gets its value: once, in a fixed order, and with a reason."""
