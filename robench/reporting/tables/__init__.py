"""Each module here adds its tables to the registry."""
