"""The FDT paper: its Tables 1-8, Figures 5 and 6, and published numbers. Nothing below knows of it."""
