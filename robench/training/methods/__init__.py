"""One file for each method of training."""
