"""Bytes to records. Nothing here knows a model."""
