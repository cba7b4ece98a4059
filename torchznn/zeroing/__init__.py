"""Zeroing and gradient networks for time-varying problems."""
