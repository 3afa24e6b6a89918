"""raymill beside its baselines. Run `python -m benchmarks --help`."""
