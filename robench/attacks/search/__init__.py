"""Searches down the margin between the true class and a target class, which spend most where it is smallest."""
