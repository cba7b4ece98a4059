"""The right-hand side of a network, or of a drive and its error, in real form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchznn.clifford.activation import Activation


def _damp(total: Tensor, x: Tensor, gain: Tensor | None) -> Tensor:
    return total if gain is None else torch.addcmul(total, gain, x, value=-1)


def _weigh(total: Tensor, x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return total
    if weights.ndim > 2:
        return total + torch.einsum("...ji,...j->...i", weights, x)
    return torch.matmul(x, weights).add_(total)


@dataclass
class Equations:
    """X^Δ = −own·X − leak·X(t − γ) − lag·X(t − σ) + A F + B F(t − σ) + ∫K (G F − spread·X) + E.

    X is (copies, *batch, n): the state x alone, or x and the error z. F is f(x) for x, and f(x + z) − f(x) for z.
    Holding z and not the response lets the tolerance apply to the error, however small it gets.
    The gains are shaped like X, the weights are transposed, (*batch, n, n), and a term that is absent is None.
    """

    activation: Activation
    number: tuple[int, int]
    shape: tuple[int, ...]
    own: Tensor | None = None
    leak: Tensor | None = None
    lag: Tensor | None = None
    spread: Tensor | None = None
    A: Tensor | None = None
    B: Tensor | None = None
    G: Tensor | None = None

    def __post_init__(self) -> None:
        self.copies = self.shape[0]
        self._axis = -len(self.shape)

    def _activate(self, x: Tensor) -> Tensor:
        return self.activation(x.view(*x.shape[:-1], *self.number)).reshape(x.shape)

    def sense(self, X: Tensor) -> Tensor:
        """F for states with any leading dimensions."""
        if self.copies == 1:
            return self._activate(X)
        drive, response = self._activate(X.cumsum(self._axis)).unbind(self._axis)
        return torch.stack([drive, response - drive], self._axis)

    def add_remembered(self, total: Tensor, X: Tensor, F: Tensor) -> Tensor:
        """Add what the kernel integrates."""
        return _weigh(_damp(total, X, self.spread), F, self.G)

    def add_present(self, total: Tensor, X: Tensor, F: Tensor) -> Tensor:
        return _weigh(_damp(total, X, self.own), F, self.A)

    def add_leak(self, total: Tensor, X: Tensor) -> Tensor:
        return _damp(total, X, self.leak)

    def add_delayed(self, total: Tensor, X: Tensor) -> Tensor:
        total = _damp(total, X, self.lag)
        return total if self.B is None else _weigh(total, self.sense(X), self.B)
