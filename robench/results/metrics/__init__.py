"""Each module here adds its metrics to the registry."""
