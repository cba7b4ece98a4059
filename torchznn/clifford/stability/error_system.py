"""All that the tests of synchronisation need to know about a network and its controller."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchznn.clifford.delays.kernels import UNBOUNDED_KERNEL, Kernel, Moment
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.network import CliffordHopfield
from torchznn.clifford.ranges import Range, has_ranges, ranges
from torchznn.clifford.stability.halanay import Lags
from torchznn.clifford.weights import Bounded, Memristive, StateFunction
from torchznn.core.errors import InputError
from torchznn.core.modes import to_numpy
from torchznn.core.results.base import Result
from torchznn.core.signals.base import Signal

# How long a stretch of time is searched for a delay that breaks its bound.
_PROBED = 100.0
# Finitely many impulses cost no rate if they enlarge the error by no more than this in all.
_FEW_IMPULSES = 1e3


class NoTest(Exception):
    """A feature that no test covers. The message is the certificate's reason."""


@dataclass(repr=False, eq=False)
class ErrorSystem(Result, kind="clifford.error_system"):
    """z^Δ = −k1·z − Σ gains[j]·(term j of z) + A f̃ + B f̃(t − σ) + G ∫K f̃, with |f̃| ≤ lipschitz·|z|.

    It is in real form, in float64 and on the CPU. The three terms are z(t − γ), z(t − σ) and ∫K z, so `gains`
    (3, n) holds C + K2, K3 and K4. `weights` holds A, B and G, or None for a zero. The kernel is scaled to mass 1,
    and its mass is in K4 and G. A term whose delay is 0 has been moved into k1 and A where it can be.
    A delayed activation's own bound is in the columns of B and G. A weight that varies is its bound.

    Attributes:
        leakage_spans: each neuron's longest leakage delay, (N,), if they differ. `lags` has the longest of all.
        delay_spans: the same for each connection, (N, N).
        impulse_rate: with `impulse_factor`, the impulses in a time T enlarge z by at most factor·e^(rate·T).
        beyond_inequality: the features that only the algebraic test covers, in words.
    """

    k1: Tensor
    gains: Tensor
    weights: list[Tensor | None]
    lipschitz: Tensor
    lags: Lags
    dim: int
    leakage_spans: Tensor | None = None
    delay_spans: Tensor | None = None
    impulse_rate: float = 0.0
    impulse_factor: float = 1.0
    beyond_inequality: str = ""

    @property
    def size(self) -> int:
        return len(self.k1)

    def sloped(self) -> list[np.ndarray | None]:
        """A L, B L and G L."""
        return [None if weight is None else (weight * self.lipschitz).numpy() for weight in self.weights]


@torch.no_grad()
def error_system(network: CliffordHopfield, gains: Sequence[Tensor]) -> ErrorSystem:
    """The error system of `network` under the four `gains`, once its assumptions have been looked at."""
    layout, scale, (leakage, delay) = network.layout, network.timescale, network.delays()
    rates = {f"k{index + 1}": layout.rates(f"k{index + 1}", gain) for index, gain in enumerate(gains)}
    if batch := network.batch_shape((leakage, delay), **{name: gain.shape[:-1] for name, gain in rates.items()}):
        raise InputError(f"The pair holds a batch {batch}; certify one network at a time.")
    k1, k2, k3, k4 = (_plain(name, gain) for name, gain in rates.items())
    A, B, G = (_real_form(network, name) for name in "ABG")
    low, high = leakage_range(network)
    impulse_rate, impulse_factor = _impulse_growth(network)
    moment = _moment(network) if G is not None or k4.any() else None
    slopes, delayed_slopes = _slopes(network)
    for lag in (leakage, delay):
        _check(lag, scale.span)

    # A leakage without delay is part of k1, up to how far it strays from the middle of its range.
    leakage_spans = np.broadcast_to(leakage.reaches.ravel(), layout.neurons)
    middle, radius = (low + high) / 2 + k2, (high - low) / 2
    k1, leak = k1 + middle * (leakage_spans == 0), middle * (leakage_spans > 0)
    leak = leak + np.where(leak < 0, -radius, radius)
    delay_spans = np.broadcast_to(delay.reaches, (layout.neurons,) * 2)
    k1, k3 = k1 + k3 * (delay_spans.diagonal() == 0), k3 * (delay_spans.diagonal() > 0)
    varying = [name for name, weight in network.weights().items() if not isinstance(weight, Tensor)]
    if not delay.reach and B is not None and network.delayed_activation is None and not varying:
        A, B = B if A is None else A + B, None

    used = np.diag(k3 != 0)
    if B is not None:
        used |= B.reshape(*layout.number, *layout.number).any((1, 3))
    leakage_longest, leakage_each = _spans(leakage_spans, leak != 0)
    delay_longest, delay_each = _spans(delay_spans, used)
    mass, ratio = moment(0.0) if moment else 0.0, delayed_slopes / slopes
    weights = [A, None if B is None else B * ratio, None if G is None or not mass else mass * G * ratio]
    features = {
        f"weights that vary with time ({', '.join(varying)})": bool(varying),
        "a leakage delay for each neuron": bool(leakage.shape and leak.any() and _differ(leakage)),
        "a delay for each connection": bool(delay.shape and used.any() and _differ(delay)),
        "an impulse gain for each neuron": bool(network.impulses and math.prod(network.impulses.gain.shape) > 1),
    }
    return ErrorSystem(
        torch.from_numpy(k1.repeat(layout.algebra.dim)),
        torch.from_numpy(np.stack([leak, k3, mass * k4]).repeat(layout.algebra.dim, 1)),
        [None if weight is None else torch.from_numpy(weight) for weight in weights],
        torch.from_numpy(slopes),
        Lags(leakage_longest, delay_longest, moment if mass else None, scale.min_graininess, scale.max_graininess),
        layout.algebra.dim,
        leakage_each,
        delay_each,
        impulse_rate,
        impulse_factor,
        " or ".join(feature for feature, present in features.items() if present),
    )


def _plain(name: str, value: Tensor) -> np.ndarray:
    if not value.isfinite().all():
        raise InputError(f"{name} is not finite.")
    return to_numpy(value).astype(float)


def _check(delay: Delay, span: tuple[float, float]) -> None:
    """The bound is the user's promise. A breach that shows is refused."""
    first = min(max(span[0], 0.0), span[1])
    delay.check(first, min(first + _PROBED * max(delay.bound, 1.0), span[1]))


def _differ(delay: Delay) -> bool:
    """Whether the entries of a delay can differ from each other at some time."""
    return not delay.signal.constant or bool(np.ptp(delay.lengths(np.zeros(1))) or np.ptp(delay.bounds))


def _spans(spans: np.ndarray, used: np.ndarray) -> tuple[float | None, Tensor | None]:
    """The longest of the delays that some term uses, and all of them if they differ."""
    if not used.any():
        return None, None
    return float(spans[used].max()), torch.from_numpy(spans * used) if np.ptp(spans[used]) else None


def _slopes(network: CliffordHopfield) -> tuple[np.ndarray, np.ndarray]:
    """The declared bounds (n,) of both activations."""
    network.check_activation()
    delayed = "lipschitz" if network.delayed_activation is None else "delayed_lipschitz"

    def declared(name: str) -> np.ndarray:
        if (bound := getattr(network, name)) is None:
            raise InputError(
                f"A certificate needs a bound on the activation's slope. Build the network with {name}=..., such as "
                "0.25 for 0.5·tanh(x/2)."
            )
        return _plain(name, bound.expand(network.layout.number).flatten())

    return declared("lipschitz"), declared(delayed)


def _moment(network: CliffordHopfield) -> Moment | None:
    kernel = network.kernel
    if isinstance(kernel, Kernel) and not kernel.is_bounded(network.timescale):
        raise NoTest(UNBOUNDED_KERNEL)
    moment = None if kernel is None else kernel.moment(network.timescale)
    if moment is not None and not math.isfinite(moment(0.0)):
        raise NoTest("The kernel's formula gives no finite bound on its mass. Give it a support, or a simpler bound.")
    return moment


def _signal_range(signal: Signal, span: tuple[float, float], advice: str) -> Range:
    """The least and the most of each entry at all times of the scale."""
    if not has_ranges(signal):
        raise NoTest(f"{signal.name} is a Python function of time, and its samples bound nothing. {advice}")
    least, most = ranges(signal, np.array(span[:1]), np.array(span[1:]))
    if not (np.isfinite(least).all() and np.isfinite(most).all()):
        raise NoTest(f"{signal.name} varies with time, and its formula gives no bound for all times. {advice}")
    return least[0], most[0]


def _weight_range(network: CliffordHopfield, name: str) -> tuple[Tensor, Tensor]:
    weight, span = network.weights()[name], network.timescale.span
    if isinstance(weight, Memristive | StateFunction):
        raise NoTest(
            f"{name} depends on the state{', as a memristive weight' * isinstance(weight, Memristive)}. Drive and "
            "response then have different weights, which neither test covers."
        )
    if isinstance(weight, Tensor):
        return (torch.from_numpy(_plain(name, weight)),) * 2
    if isinstance(weight, Bounded):
        first = min(max(span[0], weight.signal.span[0], 0.0), span[1])
        weight.check(first, min(first + _PROBED, span[1], weight.signal.span[1]))
        return weight.low, weight.high
    least, most = _signal_range(weight, span, "Declare its range with tz.clifford.Bounded(signal, low, high).")
    return torch.from_numpy(np.array(least)), torch.from_numpy(np.array(most))


def leakage_range(network: CliffordHopfield) -> Range:
    """The least and the most of C, (N,) each."""
    layout, ends = network.layout, _weight_range(network, "C")
    low, high = (end.diagonal(0, -2, -1) if layout.is_matrix(end.shape) else layout.rates("C", end) for end in ends)
    return low.numpy(), high.numpy()


def _real_form(network: CliffordHopfield, name: str) -> np.ndarray | None:
    """That of a constant weight, or of the largest sizes that a varying one reaches. None stands for 0."""
    if name not in network.weights():
        return None
    low, high = _weight_range(network, name)
    weight = low if low is high else torch.maximum(-low, high)
    return network.algebra.real_form(network.layout.full(name, weight, 2)).numpy() if weight.any() else None


def _impulse_growth(network: CliffordHopfield) -> tuple[float, float]:
    """(rate, factor) such that the impulses in a time T enlarge the error by at most factor·e^(rate·T)."""
    impulses = network.impulses
    if impulses is None:
        return 0.0, 1.0
    if impulses.function is not None:
        raise NoTest("The impulses are a function of the state, which neither test covers. A gain and a shift are.")
    least, most = _signal_range(impulses.gain, network.timescale.span, "Write it as a number or a bounded formula.")
    growth = math.log(max(np.abs(1 + least).max(), np.abs(1 + most).max(), 1.0)) * (1 + 1e-9)
    burst, frequency = impulses.crowding()
    if not impulses.period and growth * len(impulses.times) <= math.log(_FEW_IMPULSES):
        burst, frequency = len(impulses.times), 0.0
    if growth * burst > 600:
        raise NoTest("The impulses come so close together that they can enlarge the error beyond any number.")
    return growth * frequency, math.exp(growth * burst)
