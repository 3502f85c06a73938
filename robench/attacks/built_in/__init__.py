"""Each module here adds its attacks to the registry."""
