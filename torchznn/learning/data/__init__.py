"""Measured data: reading it, resampling it, and cutting it into windows."""
