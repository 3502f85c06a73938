"""Each module here registers one form of `--model`."""
