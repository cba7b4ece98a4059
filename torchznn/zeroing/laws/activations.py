"""Activations F for the law e' = −γF(e). Any elementwise function will do; these are the usual ones.

sig^r(e) stands for sign(e)·|e|^r. On complex errors F acts on the real and imaginary parts separately.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, count, positive


def signed_power(e: Tensor, power: float) -> Tensor:
    """sig^power(e), with a finite gradient at 0."""
    size = e.abs()
    return e.sign() * size.where(size > 0, 1).pow(power)


def _fraction(value: float, name: str) -> float:
    if not positive(value, name) < 1:
        raise InputError(f"{name} must lie between 0 and 1; got {value}.")
    return float(value)


def _odd(value: int) -> int:
    if count(value, "p") % 2 == 0:
        raise InputError(f"p must be odd, so that F keeps the sign of the error; got {value}.")
    return int(value)


class Activation(nn.Module):
    """An elementwise F(e). Subclass it and write `forward`, and `_settling` if the law settles in finite time.

    >>> tz.activations.SignPower(r=0.5).settling_time(4.0, gain=2.0).item()
    2.0
    """

    def settling_time(self, error: Any, gain: Any = 1.0) -> Tensor:
        """A bound on the time that e' = −gain·F(e) takes from each entry of `error` to 0; inf if it never does."""
        start = as_tensor(error, "error")
        size = torch.maximum(start.real.abs(), start.imag.abs()) if start.is_complex() else start.abs()
        return self._settling(size).where(size > 0, 0) / as_tensor(gain, "gain", size.dtype, size.device)

    def _settling(self, size: Tensor) -> Tensor:
        return torch.full_like(size, math.inf)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:g}" for name, value in vars(self).items() if type(value) in (int, float))


class Linear(Activation):
    """F(e) = e: the error decays as exp(−γt).

    >>> tz.activations.Linear()(torch.tensor(-2.0))
    tensor(-2.)
    """

    def forward(self, e: Tensor) -> Tensor:
        return e


class Power(Activation):
    """F(e) = e^p for odd `p`: fast for large errors, but only algebraic near 0.

    >>> tz.activations.Power(p=3)(torch.tensor(-2.0))
    tensor(-8.)
    """

    def __init__(self, p: int = 3) -> None:
        super().__init__()
        self.p = _odd(p)

    def forward(self, e: Tensor) -> Tensor:
        return e**self.p


class BipolarSigmoid(Activation):
    """F(e) = tanh(ξe/2) with ξ = `xi`: a bounded effort, and the rate γξ/2 near 0.

    >>> tz.activations.BipolarSigmoid(xi=4.0)(torch.tensor(100.0))
    tensor(1.)
    """

    def __init__(self, xi: float = 4.0) -> None:
        super().__init__()
        self.xi = positive(xi, "xi")

    def forward(self, e: Tensor) -> Tensor:
        return torch.tanh(self.xi / 2 * e)


class HyperbolicSine(Activation):
    """F(e) = sinh(ξe) with ξ = `xi`: any error collapses at once, and the rate is γξ near 0.

    >>> tz.activations.HyperbolicSine(xi=1.0)(torch.tensor(1.0))
    tensor(1.1752)
    """

    def __init__(self, xi: float = 1.0) -> None:
        super().__init__()
        self.xi = positive(xi, "xi")

    def forward(self, e: Tensor) -> Tensor:
        return torch.sinh(self.xi * e)


class PowerSigmoid(Activation):
    """F(e) = e^p for |e| ≥ 1, else tanh(ξe/2) / tanh(ξ/2), with `p` odd and ξ = `xi`: never slower than linear.

    >>> tz.activations.PowerSigmoid(p=3, xi=4.0)(torch.tensor([0.5, 2.0]))
    tensor([0.7900, 8.0000])
    """

    def __init__(self, p: int = 3, xi: float = 4.0) -> None:
        super().__init__()
        self.p, self.xi = _odd(p), positive(xi, "xi")

    def forward(self, e: Tensor) -> Tensor:
        return torch.where(e.abs() >= 1, e**self.p, torch.tanh(self.xi / 2 * e) / math.tanh(self.xi / 2))


class SignPower(Activation):
    """F(e) = sig^r(e) with 0 < `r` < 1: settles at exactly T = |e₀|^(1−r) / (γ(1 − r)).

    >>> tz.activations.SignPower(r=0.5)(torch.tensor(-4.0))
    tensor(-2.)
    """

    def __init__(self, r: float = 0.5) -> None:
        super().__init__()
        self.r = _fraction(r, "r")

    def forward(self, e: Tensor) -> Tensor:
        return signed_power(e, self.r)

    def _settling(self, size: Tensor) -> Tensor:
        return size ** (1 - self.r) / (1 - self.r)


class SignBiPower(SignPower):
    """F(e) = (sig^r(e) + sig^(1/r)(e)) / 2 with 0 < `r` < 1: settles by T = 2|e₀|^(1−r) / (γ(1 − r)).

    >>> tz.activations.SignBiPower(r=0.5)(torch.tensor(4.0))
    tensor(9.)
    """

    def forward(self, e: Tensor) -> Tensor:
        return (signed_power(e, self.r) + signed_power(e, 1 / self.r)) / 2

    def _settling(self, size: Tensor) -> Tensor:
        return 2 * super()._settling(size)


class Tunable(Activation):
    """F(e) = k1·sig^r(e) + k2·sig^(1/r)(e) + k3·e: settles by T = (1/k1 + r/k2) / (γ(1 − r)) from any start.

    >>> tz.activations.Tunable(r=0.5, k1=1.0, k2=1.0, k3=1.0).settling_time(1e9).item()
    3.0
    """

    def __init__(self, r: float = 0.5, k1: float = 1.0, k2: float = 1.0, k3: float = 1.0) -> None:
        super().__init__()
        self.r, self.k1, self.k2 = _fraction(r, "r"), positive(k1, "k1"), positive(k2, "k2")
        self.k3 = positive(k3, "k3", zero=True)

    def forward(self, e: Tensor) -> Tensor:
        return self.k1 * signed_power(e, self.r) + self.k2 * signed_power(e, 1 / self.r) + self.k3 * e

    def _settling(self, size: Tensor) -> Tensor:
        return torch.full_like(size, (1 / self.k1 + self.r / self.k2) / (1 - self.r))


class FixedTime(Activation):
    """F(e) = a·sig^p(e) + b·sig^q(e) with p < 1 < q: settles by T = (1/(a(1 − p)) + 1/(b(q − 1))) / γ.

    >>> tz.activations.FixedTime(a=1.0, b=1.0, p=0.5, q=2.0).settling_time(1e9).item()
    3.0
    """

    def __init__(self, a: float = 1.0, b: float = 1.0, p: float = 0.5, q: float = 2.0) -> None:
        super().__init__()
        self.a, self.b, self.p, self.q = positive(a, "a"), positive(b, "b"), _fraction(p, "p"), positive(q, "q")
        if self.q <= 1:
            raise InputError(f"q must be above 1; got {q}.")

    def forward(self, e: Tensor) -> Tensor:
        return self.a * signed_power(e, self.p) + self.b * signed_power(e, self.q)

    def _settling(self, size: Tensor) -> Tensor:
        return torch.full_like(size, 1 / (self.a * (1 - self.p)) + 1 / (self.b * (self.q - 1)))


class PredefinedTime(Activation):
    """F(e) = exp(|e|^p)·sig^(1−p)(e) / p with 0 < `p` < 1: settles at T = (1 − exp(−|e₀|^p)) / γ, before 1/γ.

    >>> tz.activations.PredefinedTime(p=0.5).settling_time(1e9, gain=4.0).item()
    0.25
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = _fraction(p, "p")

    def forward(self, e: Tensor) -> Tensor:
        return signed_power(e, self.p).abs().exp() * signed_power(e, 1 - self.p) / self.p

    def _settling(self, size: Tensor) -> Tensor:
        return -torch.expm1(-(size**self.p))
