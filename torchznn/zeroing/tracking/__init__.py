"""Solving one sample ahead, for data that arrive one sample at a time."""
