"""Zeroing and gradient networks for time-varying problems."""

from torchznn.zeroing.laws import activations

__all__ = ["activations"]
