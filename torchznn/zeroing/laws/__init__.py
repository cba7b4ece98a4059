"""What is imposed on the error E: gains, activations, noise, and laws of one's own."""

from torchznn.zeroing.laws.custom import Custom
from torchznn.zeroing.laws.ready_made import ActivatedIntegral, Harmonic, PrescribedTime

__all__ = ["ActivatedIntegral", "Custom", "Harmonic", "PrescribedTime"]
