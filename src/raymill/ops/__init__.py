"""Tensor operations that do less work than the stock ones, for the same result."""
