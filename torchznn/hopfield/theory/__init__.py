"""Proving that a discrete Hopfield network converges, or that it does not."""
