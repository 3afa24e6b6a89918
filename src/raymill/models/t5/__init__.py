"""T5, from frames of features to tokens."""
