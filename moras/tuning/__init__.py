"""Tuning FP-Better's settings for one architecture, on validation images."""
