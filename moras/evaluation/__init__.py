"""What an evaluation scores, on which images, and how it checks itself."""
