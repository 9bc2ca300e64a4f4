"""The three stages of a run. Each is planned, which checks all input, and then carried out."""
