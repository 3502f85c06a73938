"""Each module here adds a way of keeping data to the registry."""
