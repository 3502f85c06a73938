"""The commands that make results: those that exist, from an empty folder, and those that are missing."""
