"""Each module has `comparisons(device)`, whose names start with its own."""
