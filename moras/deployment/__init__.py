"""A trained model at work: exported for other programs, or run on image files."""
