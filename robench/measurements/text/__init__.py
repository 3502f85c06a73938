"""What the measurements' commands print, as lines of text."""
