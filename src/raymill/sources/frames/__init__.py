"""Frames of features with their tokens: by default, spectrograms with piano notes."""
