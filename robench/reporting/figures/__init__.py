"""Each module here adds its figures to the registry."""
