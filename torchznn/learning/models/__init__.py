"""Discrete-time models: known plants and neural integrators."""
