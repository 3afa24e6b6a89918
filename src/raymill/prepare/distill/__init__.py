"""A teacher's vectors for a corpus."""
