"""Hopfield networks: discrete ones with time-varying weights, and the classical continuous one."""

from torchznn.hopfield.continuous import ContinuousHopfield
from torchznn.hopfield.discrete import DiscreteHopfield
from torchznn.hopfield.dynamics.attractors import Attractors
from torchznn.hopfield.dynamics.result import Run
from torchznn.hopfield.reading import read_patterns
from torchznn.hopfield.recall import Capacity, capacity, corrupt
from torchznn.hopfield.theory.convergence import Cycle
from torchznn.hopfield.theory.hypotheses import Hypotheses
from torchznn.hopfield.weights.signals import Increments, Scaled, Tail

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
    "read_patterns",
]
