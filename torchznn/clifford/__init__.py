"""Clifford-valued Hopfield networks with delays on time scales, and their synchronisation."""

from torchznn.clifford.algebra import Clifford
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.design import design_gains
from torchznn.clifford.impulses import Impulses
from torchznn.clifford.network import CliffordHopfield
from torchznn.clifford.reading import read_starts
from torchznn.clifford.stability.certificate import SynchronizationCertificate
from torchznn.clifford.stability.halanay import halanay_rate
from torchznn.clifford.synchronization import Synchronization
from torchznn.clifford.timescale import TimeScale
from torchznn.clifford.weights import Bounded, Memristive

__all__ = [
    "Bounded",
    "Clifford",
    "CliffordHopfield",
    "ExponentialKernel",
    "Impulses",
    "Kernel",
    "Memristive",
    "Synchronization",
    "SynchronizationCertificate",
    "TimeScale",
    "design_gains",
    "halanay_rate",
    "read_starts",
]
