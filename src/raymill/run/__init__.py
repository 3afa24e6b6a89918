"""The run folder: its checkpoints, lock, metrics and summary."""
