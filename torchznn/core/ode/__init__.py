"""Solving y' = f(t, y): the entry point, the drivers and the methods."""
