"""Grids of trainings, and the tables that set them side by side."""
