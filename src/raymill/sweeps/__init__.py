"""Sweeps without Ray: which points to try, and the folder in which the trials are recorded."""
