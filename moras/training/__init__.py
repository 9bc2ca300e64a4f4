"""From settings to a trained network: what every command that trains has in common."""
