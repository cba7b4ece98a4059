"""The right-hand side of a network, or of a drive and its error, in real form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchznn.clifford.activation import Activation


def _weigh(total: Tensor, x: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return total
    if weights.ndim > 2:
        return total + torch.einsum("...ji,...j->...i", weights, x)
    return torch.matmul(x, weights).add_(total)


@dataclass
class Equations:
    """X^Δ = −own·X − leak·X(t − γ) − lag·X(t − σ) + A F + B F(t − σ) + G ∫K F − spread·∫K z + E.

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

    def remembered(self, X: Tensor, F: Tensor | None = None) -> Tensor:
        """What the kernel integrates: F, followed by z if the controller needs it."""
        F = self.sense(X) if F is None else F
        return F if self.spread is None else torch.cat([F, X.narrow(self._axis, 1, 1)], self._axis)

    def add_present(self, total: Tensor, X: Tensor, F: Tensor) -> Tensor:
        return _weigh(total if self.own is None else torch.addcmul(total, self.own, X, value=-1), F, self.A)

    def add_leak(self, total: Tensor, X: Tensor) -> Tensor:
        return total if self.leak is None else torch.addcmul(total, self.leak, X, value=-1)

    def add_delayed(self, total: Tensor, X: Tensor) -> Tensor:
        total = total if self.lag is None else torch.addcmul(total, self.lag, X, value=-1)
        return total if self.B is None else _weigh(total, self.sense(X), self.B)

    def add_distributed(self, total: Tensor, integral: Tensor) -> Tensor:
        if self.spread is not None:
            integral, error = integral.split(2, self._axis)
            total = torch.addcmul(total, self.spread, error, value=-1)
        return _weigh(total, integral, self.G)
