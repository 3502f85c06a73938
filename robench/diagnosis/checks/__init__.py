"""One file for each part that is checked."""
