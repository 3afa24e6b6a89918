"""The scripts and off-the-shelf trainers that raymill replaces, as their users write them."""
