"""Hopfield networks: discrete ones with time-varying weights, and the classical continuous one."""

from torchznn.hopfield.attractors import Attractors
from torchznn.hopfield.continuous import ContinuousHopfield
from torchznn.hopfield.convergence import Cycle
from torchznn.hopfield.hypotheses import Hypotheses
from torchznn.hopfield.memory import Capacity, capacity, corrupt
from torchznn.hopfield.network import DiscreteHopfield
from torchznn.hopfield.runs import Run
from torchznn.hopfield.signals import Increments, Scaled, Tail

__all__ = [
    "Attractors",
    "Capacity",
    "ContinuousHopfield",
    "Cycle",
    "DiscreteHopfield",
    "Hypotheses",
    "Increments",
    "Run",
    "Scaled",
    "Tail",
    "capacity",
    "corrupt",
]
