"""Packed causal-LM training: speech codes to text, and text."""
