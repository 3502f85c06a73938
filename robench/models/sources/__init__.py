"""Each module here adds a place that models come from to the registry."""
