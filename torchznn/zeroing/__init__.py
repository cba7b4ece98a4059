"""Zeroing and gradient networks for time-varying problems."""

from torchznn.zeroing import activations

__all__ = ["activations"]
