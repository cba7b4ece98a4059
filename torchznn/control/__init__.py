"""Predictive control and robot arms."""
