"""Kernels of the distributed delay."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchznn.clifford.activation import in_t
from torchznn.clifford.timescale import MAX_POINTS, TimeScale
from torchznn.core import quadrature
from torchznn.core.errors import InputError
from torchznn.core.results.base import Result, to_numpy
from torchznn.core.signals.convert import as_signal
from torchznn.core.signals.sampled import Sampled
from torchznn.core.tensors import as_tensor, keep, positive

#: The longest lag at which a kernel is looked at when it has no `support`.
MAX_LAG = 2.0**20
_SHORTEST_LAG = 2.0**-20
# Jumps are looked up to this lag, since a formula such as floor(s) has no end of them.
_LAST_JUMP = 1024
# The tolerance is shared among about this many panels.
_SHARES = 256


@dataclass(repr=False, eq=False)
class Moment(Result, kind="clifford.moment"):
    """An upper bound, for all times of a scale, on K̂(λ) = ∫ K(s) e^(λs) Δs. It holds for λ below `limit`.

    It is Σ weights·e^(λ·lags), or else that of the exponential kernel of `rate` on gaps up to `gap`.
    """

    limit: float
    rate: float = 0.0
    gap: float = 0.0
    lags: Tensor | None = None
    weights: Tensor | None = None

    def __call__(self, decay: float) -> float:
        if decay >= self.limit:
            return math.inf
        if self.lags is not None and self.weights is not None:
            return float(self.weights @ (decay * self.lags).exp())
        room = self.rate - (math.expm1(decay * self.gap) / self.gap if self.gap else decay)
        return self.rate / room if room > 0 else math.inf


class ExponentialKernel(nn.Module):
    """K(s) = rate·exp(−rate·s), with mass 1 on every time scale and a cost of O(1) a step.

    Its integral v is one more state: v' = rate·(f − v) on intervals, and v ← (v + μ·rate·f)/(1 + μ·rate) on
    arrival across a gap μ. On hℤ that is K(s) = rate·(1 + h·rate)^(−1 − s/h).

    Args:
        rate: a positive number, or a 0-dim tensor that may take gradients.

    >>> tz.ExponentialKernel(2.0).moment(tz.TimeScale.real())(1.0)
    2.0
    """

    rate: Tensor

    def __init__(self, rate: Any) -> None:
        super().__init__()
        positive(rate, "The kernel's rate")
        keep(self, "rate", as_tensor(rate, "The kernel's rate"))

    def moment(self, timescale: TimeScale) -> Moment:
        """The function λ ↦ ∫ K(s) e^(λs) Δs on `timescale`, bounded from above. At 0 it is the mass."""
        rate, gap = positive(self.rate, "The kernel's rate"), timescale.max_graininess
        return Moment(math.log1p(rate * gap) / gap if gap else rate, rate, gap)

    def extra_repr(self) -> str:
        return f"rate={self.rate.item():g}"


class Kernel:
    """Any bounded kernel K(s) ≥ 0 that decays at least exponentially. It takes no gradients.

    Its integral is ∫ K(t − u) f(u) du over the intervals of the past, plus μ·K(t − u)·f(u) for each point u that
    follows a gap μ. On hℤ that is h·Σ K(jh)·f(t − jh). A step costs time in proportion to `support`.

    Args:
        function: a function of the lag s, a formula in s, or a `Sampled` signal, whose dips below 0 count as 0.
        support: the lag beyond which K is 0. By default, where the rest of the mass falls below the tolerance.
        tolerance: the error allowed in ∫|K|, as a share of the mass. The rounding of a float32 function adds to it.

    >>> kernel = tz.clifford.Kernel("4 * s * exp(-2 * s)")
    >>> round(kernel.moment(tz.TimeScale.real())(0.0), 6), round(kernel.support)
    (1.0, 12)
    """

    def __init__(self, function: Any, support: float | None = None, tolerance: float = 1e-9) -> None:
        from scipy.interpolate import PPoly

        text = in_t(function, "s", "The kernel") if isinstance(function, str) else function
        self._signal = as_signal(text, "The kernel")
        if self._signal.shape or self._signal.is_complex:
            raise InputError(f"The kernel must give one real number for each lag; it has shape {self._signal.shape}.")
        # The rounding of a function that works in float32 must not be taken for detail.
        single = self._signal.dtype == torch.float32 or getattr(self._signal, "eps", 0.0) > 1e-10
        self._dtype = torch.float32 if single else torch.float64
        self._rounding = 16 * torch.finfo(self._dtype).eps
        self.tolerance = positive(tolerance, "tolerance")
        if not 1e-15 <= self.tolerance <= 1e-2:
            raise InputError(f"The kernel's tolerance must be from 1e-15 to 1e-2; got {tolerance:g}.")
        reach = min(self._signal.span[1], math.inf if support is None else positive(support, "support"))
        self._signal.require_span(0.0, min(reach, MAX_LAG))
        low, high, values = self._survey(reach)
        masses = (quadrature.weights(low, high) * values.numpy()).sum(1)
        tails = masses[::-1].cumsum()[::-1]
        self._mass = float(tails[0])
        if not self._mass > 0:
            raise InputError("The kernel is 0 wherever it was looked at. If it is a narrow peak, give its support.")
        kept = int(np.count_nonzero(tails > self.tolerance * self._mass / 2))
        self.support = float(high[kept - 1] if reach == math.inf else reach)
        self._limit = math.inf
        if reach == math.inf and masses[kept:].any():
            # An exponential tail squares its share when the lag doubles.
            far = masses[low >= min(2 * self.support, MAX_LAG / 2)].sum()
            if far > self.tolerance**1.5 * self._mass:
                raise InputError(
                    "The kernel does not decay exponentially, which the model needs. Cut it off with "
                    "Kernel(function, support=...)."
                )
            self._limit = -math.log(self.tolerance) / self.support / 2
        kept = kept if reach == math.inf else len(low)
        #: Between these lags the kernel is the quartic `table`.
        self.edges = self._coarsen(low[:kept], high[:kept], values[:kept].numpy())
        samples = self(quadrature.nodes(self.edges[:-1], self.edges[1:]))
        powers = samples @ quadrature.TO_POWERS.T / np.diff(self.edges)[:, None] ** np.arange(5)
        self.table = PPoly(powers.T[::-1], self.edges)
        #: The longest lag at which a point counts. The search for the support stops just short of a jump to 0.
        self.reach = self.support * (1 + 1e-7) if reach == math.inf else reach
        height = 1e-4 * float(values.max())
        #: The lags at which the kernel jumps.
        self.jumps = self._find_jumps(low, high, height)
        if reach < math.inf and samples[-1, -1] > height:
            self.jumps = np.append(self.jumps, reach)

    def __repr__(self) -> str:
        return f"Kernel(support={self.support:g}, tolerance={self.tolerance:g})"

    def __call__(self, lags: np.ndarray) -> np.ndarray:
        """K at NumPy lags."""
        flat = torch.from_numpy(np.ravel(lags).astype(float))
        with torch.no_grad():
            values = to_numpy(self._signal.values(flat.to(self._signal.device))).astype(float)
        if isinstance(self._signal, Sampled) and self._signal.samples.min() >= 0:
            values = values.clip(0)
        if (bad := ~(values >= -1e-12 * np.abs(values).max(initial=0)) | (values == math.inf)).any():
            raise InputError(
                f"The kernel is {values[bad][0]:g} at the lag {flat.numpy()[bad][0]:.6g}; it must be finite and not "
                "negative. A sign belongs in G."
            )
        return values.clip(0).reshape(np.shape(lags))

    def _survey(self, reach: float) -> quadrature.Panels:
        """Fine panels, octave by octave, so that no unit of time is assumed."""
        self(np.zeros(1))
        parts, mass, added, start = [], 0.0, 0.0, 0.0
        stop = _SHORTEST_LAG * (1.0 if reach == math.inf else reach)
        while start < (MAX_LAG if reach == math.inf else reach):
            edges = np.union1d(np.linspace(start, stop, 33), self._features(start, stop))
            share = self.tolerance / _SHARES
            try:
                part = quadrature.resolve(
                    lambda lags: torch.from_numpy(self(lags)).to(self._dtype),
                    *(edges[:-1], edges[1:], share * mass, share * (stop - start) / 32, "The kernel"),
                )
            except InputError:
                # Formulas such as 1 / cosh(s) overflow long after they have ceased to matter.
                if start > 256 and added < self.tolerance**2 * mass:
                    break
                raise
            parts.append(part._replace(values=part.values.double()))
            added = float((quadrature.weights(part.low, part.high) * part.values.numpy()).sum())
            mass, start, stop = mass + added, stop, 2 * stop
        return quadrature.join(*parts)

    def _features(self, start: float, stop: float) -> np.ndarray:
        """The lags at which a narrow window or a peak among samples could hide between the nodes."""
        if (spacing := self._signal.max_step) < math.inf:
            return np.arange(start, stop, spacing)
        jumps = self._signal.breakpoints(start, stop) if stop <= _LAST_JUMP else []
        return np.clip(jumps, start, stop)

    def _coarsen(self, low: np.ndarray, high: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The edges of fewer panels, each of which fits the fine ones within it."""
        lags, weights = quadrature.nodes(low, high), quadrature.weights(low, high)
        edges, pending = [0.0], [(0, len(low))]
        while pending:
            i, j = pending.pop()
            width = high[j - 1] - low[i]
            powers = quadrature.TO_POWERS @ self(low[i] + width * quadrature.NODES)
            misfit = np.abs(np.polyval(powers[::-1], (lags[i:j] - low[i]) / width) - values[i:j])
            misfit = (misfit - self._rounding * values[i:j]).clip(0)
            if j - i == 1 or (misfit * weights[i:j]).sum() <= self.tolerance * self._mass / _SHARES:
                edges.append(high[j - 1])
            else:
                pending += [((i + j) // 2, j), (i, (i + j) // 2)]
        return np.unique(edges)

    def _find_jumps(self, low: np.ndarray, high: np.ndarray, height: float) -> np.ndarray:
        """Only a jump keeps its height across a panel that was halved to almost nothing."""
        # One that lies on a panel's edge has halved nothing.
        low, high = np.r_[low, high[:-1] * (1 - 1e-8)], np.r_[high, high[:-1] * (1 + 1e-8)]
        left, right = self(low), self(high)
        steep = (np.abs(right - left) > height) & (high - low < 1e-7 * high)
        low, high, left, right = low[steep], high[steep], left[steep], right[steep]
        for _ in range(32 if steep.any() else 0):
            value = self(middle := (low + high) / 2)
            before = np.abs(value - left) < np.abs(value - right)
            low, high = np.where(before, middle, low), np.where(before, high, middle)
        return np.unique(high)

    def at_points(self, lags: np.ndarray, size: float | None = None) -> np.ndarray:
        """K at any lags. Between points up to `size`, rounding as in 3 × 0.1 does not take a lag across a jump."""
        reach = self.reach
        if size is not None:
            digits = 14 - math.floor(math.log10(size))
            lags, reach = lags.round(digits), np.round(reach, digits)
        values, near = np.zeros_like(lags), lags <= reach
        if near.any():
            values[near] = self(lags[near].clip(0))
        return values

    def lattice(self, step: float) -> np.ndarray:
        """The weights h·K(jh) for j = 0, 1, ... on hℤ with h = `step`."""
        points = math.floor(self.reach / step + 1e-9) + 1
        if points > MAX_POINTS:
            raise InputError(f"The kernel covers {points:,} steps of {step:g}, and the limit is {MAX_POINTS:,}.")
        return step * self.at_points(step * np.arange(points), self.reach)

    def moment(self, timescale: TimeScale) -> Moment:
        """The function λ ↦ ∫ K(s) e^(λs) Δs on `timescale`, bounded from above. At 0 it is the mass."""
        edges = np.union1d(self.edges, np.linspace(0, self.support, 2049))
        lags = quadrature.nodes(edges[:-1], edges[1:])
        if timescale.step:
            weights = self.lattice(timescale.step)
            lags = timescale.step * np.arange(len(weights))
        elif not (gap := timescale.max_graininess):
            weights = quadrature.weights(edges[:-1], edges[1:]) * np.abs(self.table(lags))
        else:
            from scipy.ndimage import maximum_filter1d

            # The mass moves with t. A gap takes K from its later end, which is at most `gap` nearer.
            width = (self.support + gap) / 4096
            lags = np.concatenate([lags.ravel(), edges])
            peaks = np.zeros(4098)
            np.maximum.at(peaks, (lags / width).astype(int), self(lags))
            cells = math.ceil(gap / width) + 2
            weights = 1.001 * width * maximum_filter1d(peaks, cells, mode="constant", origin=(cells - 1) // 2)
            lags = width * np.arange(1, len(peaks) + 1)
        # The last term stands for the table's error and for the tail that was cut off.
        unseen = 4 * (self.tolerance + self._rounding) * weights.sum()
        lags, weights = np.append(lags, self.support), np.append(weights, unseen)
        limit = min(self._limit, 500 / lags.max())
        return Moment(float(limit), lags=torch.from_numpy(lags), weights=torch.from_numpy(weights))
