"""Building, saving, exporting and running each kind of model."""
