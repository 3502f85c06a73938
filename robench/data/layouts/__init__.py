"""The built-in layouts. Each module registers one way of storing a data set."""
