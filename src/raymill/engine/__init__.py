"""The training loop and all that it keeps. It knows no recipe by name and does not import Ray."""
