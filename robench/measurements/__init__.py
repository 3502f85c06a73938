"""Each module here adds one measurement to the registry."""
