"""Searches down the margin between the true class and one rival, which spend most where it is smallest."""
