"""The gpt recipe: a language model from scratch."""
