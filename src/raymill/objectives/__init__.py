"""Hidden states to summed losses."""
