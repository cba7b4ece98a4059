"""A drive network, its response, and the controller between them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.network import CliffordHopfield
from torchznn.clifford.reading import GAINS, gains, network_arguments, read_settings
from torchznn.clifford.stability import lmi
from torchznn.clifford.stability.bounds import NoTest
from torchznn.clifford.stability.certificate import SynchronizationCertificate
from torchznn.clifford.stability.certify import (
    at_alphas,
    by_comparison,
    by_search,
    fastest,
    from_multipliers,
    from_weights,
    unknown,
)
from torchznn.clifford.stability.error_system import ErrorSystem, error_system
from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike
from torchznn.core.modes import to_numpy
from torchznn.core.ode.flow import Settings
from torchznn.core.ode.system import System
from torchznn.core.results.solution import Solution
from torchznn.core.signals.base import Signal
from torchznn.core.signals.trace import Trace
from torchznn.core.tensors import as_tensor, choice, keep, own_dtype, positive


class Synchronization(System):
    """The drive x and the response y of one network, with z = y − x fed back into the response:

        u = −k1·z − k2·z(t − γ) − k3·z(t − σ(t)) − k4·∫₀^∞ K(s) z(t − s) Δs

    `solve(pair, (x0, y0), t)` gives z as `y`, its Euclidean norm as `residual`, and the `states` "drive" and
    "response". Each gain is a number, (N,), a diagonal matrix or (*batch, N), of either sign. If the delays differ,
    neuron i is controlled behind its own γ_i and σ_ii. Impulses act on drive and response alike.

    Args:
        network: a `CliffordHopfield`.
        k1: the gain on the present error.
        k2: the gain on the error behind the leakage delay.
        k3: the gain on the error behind the delay.
        k4: the gain on the error behind the kernel. It has no effect in a network without one.

    >>> net = tz.CliffordHopfield(tz.Clifford(0, 1), C=[1.0], B=[[[0.0, 3.0]]], delay=0.5)
    >>> pair = tz.Synchronization(net, k1=4.0)
    >>> sol = tz.solve(pair, ([[1.0, 0.0]], [[0.0, 1.0]]), [0.0, 2.0, 4.0])
    >>> bool((sol.residual <= pair.certify().envelope(sol.t, sol.residual[0])).all())
    True
    """

    state_dims = 2
    k1: Tensor
    k2: Tensor
    k3: Tensor
    k4: Tensor

    def __init__(self, network: CliffordHopfield, k1: Any = 0.0, k2: Any = 0.0, k3: Any = 0.0, k4: Any = 0.0) -> None:
        super().__init__()
        if not isinstance(network, CliffordHopfield):
            raise InputError(f"Synchronization takes a tz.CliffordHopfield; got {network!r:.80}.")
        self.network = network
        for name, gain in zip(GAINS, (k1, k2, k3, k4), strict=True):
            dtype = own_dtype(gain) or network.like.dtype
            keep(self, name, as_tensor(gain, name, dtype, network.like.device, real=True))
        network.batch_shape((), **{name: gain.shape[:-1] for name, gain in zip(GAINS, self._rates(), strict=True)})
        #: The certificate that `design_gains` found, whose witness `certify` tries again.
        self.design: SynchronizationCertificate | None = None

    @classmethod
    def read(cls, path: PathLike) -> "Synchronization":
        """The pair in a file that `CliffordHopfield.read` takes, with its gains k1 to k4.

        >>> _ = open("pair.yaml", "w").write("algebra: [0, 0]\\nC: 1\\nA: [[3]]\\nk1: 4")
        >>> tz.Synchronization.read("pair.yaml").certify().verdict
        'certified'
        """
        return build_pair(read_settings(path))

    @property
    def gains(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(k1, k2, k3, k4)."""
        return self.k1, self.k2, self.k3, self.k4

    def _rates(self) -> list[Tensor]:
        """The gains as (*batch, N)."""
        return [self.network.layout.rates(name, gain) for name, gain in zip(GAINS, self.gains, strict=True)]

    def initial_state(self, y0: Any, t0: Any) -> tuple[Tensor, list[Signal]]:
        """The drive's state at `t0` and both histories, from the pair of starts `y0`."""
        if not isinstance(y0, tuple | list) or len(y0) != 2:
            raise InputError("A pair starts from (x0, y0): a state or a history each for drive and response.")
        return self.network.read_starts({"x0": y0[0], "y0": y0[1]}, t0)

    @property
    def continuous(self) -> bool:  # type: ignore[override]
        """Whether the scale holds an interval."""
        return self.network.continuous

    def time_dependence(self, state: tuple[Tensor, list[Signal]], t0: float) -> list[Trace]:
        """That of the network, near the drive's `state` at `t0`."""
        return self.network.time_dependence(state, t0)

    def evolve(self, state: tuple[Tensor, list[Signal]], t: Tensor, settings: Settings) -> Solution:
        """Run from the `state` of `initial_state` through the times `t`, with the `settings` of `solve`."""
        return self.network.simulate(state, t, settings, _report, self._rates())

    def certify(
        self, method: str = "auto", *, rate: float | None = None, alphas: Any = None
    ) -> SynchronizationCertificate:
        """Try to prove that the error decays exponentially from every history, for all delays within their bounds.

        Args:
            method: "algebraic"; "lmi", the matrix inequality, for up to 256 real states; or "auto", which goes on
                to the second if the first fails.
            rate: a rate that the certificate must reach. Without it, any will do.
            alphas: (α1, α21, α22, α3), to try the matrix inequality there alone. By default they are searched.
        """
        choice(method, "method", ("auto", "algebraic", "lmi"))
        wanted = 0.0 if rate is None else positive(rate, "rate", zero=True)
        if alphas is not None and method == "algebraic":
            raise InputError("alphas belong to the matrix inequality; leave out method='algebraic'.")
        states = self.network.neurons * self.network.algebra.dim
        large = f"The matrix inequality takes at most {lmi.MAX_STATES} real states, and this has {states:,}."
        if states > lmi.MAX_STATES and (method == "lmi" or alphas is not None):
            raise InputError(f"{large} Use method='algebraic'.")
        try:
            system = error_system(self.network, self.gains)
        except NoTest as obstacle:
            return unknown(str(obstacle))
        best, reasons = None if alphas is not None else self._designed(system, method), []
        if method != "lmi" and alphas is None:
            result = by_comparison(system, wanted)
            best = fastest(best, result)
            reasons += [] if result else [result.reason]
        if method != "algebraic" and not (best and (best.rate or 0.0) >= wanted):
            if system.beyond_inequality:
                reasons.append(f"The matrix inequality does not cover {system.beyond_inequality}.")
            elif states > lmi.MAX_STATES:
                reasons.append(large)
            else:
                result = by_search(system) if alphas is None else at_alphas(system, alphas)
                best = fastest(best, result)
                reasons += [] if result else [result.reason]
        if best and (best.rate or 0.0) >= wanted:
            return best
        reasons += [f"The fastest rate certified is {best.rate:.4g}, short of {wanted:g}."] if best else []
        if system.impulse_rate:
            reasons.append(f"The impulses take {system.impulse_rate:.4g} off the rate.")
        gap = system.lags.max_graininess
        if gap * float(system.k1.max()) > 1:
            reasons.append(f"A k1 above {1 / gap:g} overshoots across the gap of {gap:g}.")
        return unknown(" ".join([*reasons, "The pair may still synchronise; design_gains looks for certified gains."]))

    def _designed(self, system: ErrorSystem, method: str) -> SynchronizationCertificate | None:
        """The design's witness, checked against the coefficients as they are now."""
        if self.design is None or method not in ("auto", self.design.test):
            return None
        if self.design.test == "algebraic":
            return from_weights(system, to_numpy(self.design.witness["v"]))
        return from_multipliers(system, lmi.tighten(system, self.design.multipliers()))

    def extra_repr(self) -> str:
        shown = (np.array2string(to_numpy(gain), precision=4, threshold=8, separator=", ") for gain in self.gains)
        return ", ".join(f"k{index + 1}={text}" for index, text in enumerate(shown))


def _report(t: Tensor, states: Tensor, shape: tuple[int, ...], stats: dict[str, Any]) -> Solution:
    norm = torch.linalg.vector_norm(states[:, 1], dim=-1)
    drive, error = states.unflatten(-1, shape).unbind(1)
    return Solution(t, error, norm, states={"drive": drive, "response": drive + error}, stats=stats)


def build_pair(settings: Mapping[str, Any]) -> Synchronization:
    """The pair that the settings of a file or a config describe."""
    return Synchronization(CliffordHopfield(**network_arguments(settings)), *gains(settings))
