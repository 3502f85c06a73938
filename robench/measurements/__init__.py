"""Each module here adds one measurement to the registry. `text/` has what their commands print."""
