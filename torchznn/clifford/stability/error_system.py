"""All that the tests of synchronisation need to know about a network and its controller."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.network import CliffordHopfield
from torchznn.clifford.stability.halanay import Lags
from torchznn.core.errors import InputError
from torchznn.core.results.base import Result

# How long a stretch of time is searched for a delay that breaks its bound.
_PROBED = 100.0


@dataclass(repr=False, eq=False)
class ErrorSystem(Result, kind="clifford.error_system"):
    """z^Δ = −k1·z − Σ gains[j]·(term j of z) + A f̃ + B f̃(t − σ) + G ∫K f̃, with |f̃| ≤ lipschitz·|z|.

    It is in real form, in float64 and on the CPU. The three terms are z(t − γ), z(t − σ) and ∫K z, so `gains`
    (3, n) holds C + K2, K3 and K4. `weights` holds A, B and G, or None for a zero. The kernel is scaled to mass 1,
    and its mass is in K4 and G. A term whose delay is 0 has been moved into k1 and A.
    """

    k1: Tensor
    gains: Tensor
    weights: list[Tensor | None]
    lipschitz: Tensor
    lags: Lags
    dim: int

    @property
    def size(self) -> int:
        return len(self.k1)

    def sloped(self) -> list[np.ndarray | None]:
        """A L, B L and G L."""
        return [None if weight is None else (weight * self.lipschitz).numpy() for weight in self.weights]


@torch.no_grad()
def error_system(network: CliffordHopfield, gains: Sequence[Tensor]) -> ErrorSystem:
    """The error system of `network` under the four `gains`, once its assumptions have been looked at."""
    if network.lipschitz is None:
        raise InputError(
            "A certificate needs a bound on the activation's slope. Build the network with lipschitz=..., such as "
            "0.25 for 0.5·tanh(x/2)."
        )
    leakage, delay = network.delays()
    scale, shape = network.timescale, (network.neurons, network.algebra.dim)
    network.check_activation()
    first = min(max(scale.span[0], 0.0), scale.span[1])
    delay.check(first, min(first + _PROBED * max(delay.bound, 1.0), scale.span[1]))

    def plain(name: str, value: Tensor, dims: int) -> Tensor:
        if value.ndim > dims:
            raise InputError(f"{name} holds a batch {tuple(value.shape[:-dims])}; certify one network at a time.")
        if not value.isfinite().all():
            raise InputError(f"{name} is not finite.")
        return value.detach().to("cpu", torch.float64, copy=True)

    def diagonal(name: str, value: Tensor) -> Tensor:
        return plain(name, value, 1)[..., None].expand(shape).flatten()

    def matrix(name: str) -> Tensor | None:
        weight = getattr(network, name)
        return None if weight is None or not weight.any() else network.algebra.real_form(plain(name, weight, 3))

    k1, k2, k3, k4 = (diagonal(f"k{index + 1}", gain) for index, gain in enumerate(gains))
    leak, (A, B, G) = diagonal("C", network.C) + k2, map(matrix, "ABG")
    if not leakage.reach:
        k1, leak = k1 + leak, 0 * leak
    if not delay.reach:
        k1, k3, A, B = k1 + k3, 0 * k3, B if A is None else A if B is None else A + B, None
    moment = network.kernel.moment(scale) if network.kernel is not None and (G is not None or k4.any()) else None
    mass = moment(0.0) if moment else 0.0
    lags = Lags(
        float(leakage.reach) if leak.any() else None,
        float(delay.reach) if k3.any() or B is not None else None,
        moment if mass else None,
        scale.min_graininess,
        scale.max_graininess,
    )
    weights = [A, B, None if G is None or not mass else mass * G]
    slopes = plain("lipschitz", network.lipschitz, 2).expand(shape).flatten().clone()
    return ErrorSystem(k1.clone(), torch.stack([leak, k3, mass * k4]), weights, slopes, lags, shape[1])
