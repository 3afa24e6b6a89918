"""A causal language model of transformers, with or without an adapter."""
