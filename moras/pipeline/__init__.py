"""The command run: a search, then its finalists beside the baselines."""
