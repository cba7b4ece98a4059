"""The flow of e' = −F(e) for any activation, without stepping.

The time to fall from one size to another is ∫ de / F(e). Tabulated once over u = log|e|, it gives every entry at
every time by inversion. This neither chatters after a finite-time law has settled nor overflows with F.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.guards import first_order_only

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)
# The table ends this far, in u, below the smaller of 1 and the largest start. Below it the error is 0.
_DEPTH = 80.0
_MAX_CELLS = 200_000


class _Branch:
    """Θ(u), the time to fall from the top of the table to e = sign·exp(u)."""

    def __init__(self, activation: Callable[[Tensor], Tensor], sign: float, top: Tensor) -> None:
        self.activation, self.sign = activation, sign
        highest = math.log(max(float(top), 1e-100)) + 1e-9
        self.bottom = min(highest, 0.0) - _DEPTH
        cells = round(20 * (highest - self.bottom))
        edges = torch.linspace(highest, self.bottom, cells, dtype=torch.float64, device=top.device)
        with torch.no_grad():
            self.edges = self._refine(edges)
            speed = sign * activation(sign * self.edges.exp())
            #: Whether F pushes every error of this sign towards zero and vanishes there.
            self.valid = len(self.edges) <= _MAX_CELLS and bool(
                (speed >= 0).all() & ~(activation(0 * top[None]).abs() > 0)
            )
        cost = self._integral(self.edges[1:], self.edges[:-1])
        self.times = torch.cat([cost.new_zeros(1), cost.cumsum(0)])

    def _slowness(self, u: Tensor) -> Tensor:
        size = u.exp()
        with torch.no_grad():
            speed = self.sign * self.activation(self.sign * size)
            tame = (speed > 1e-150) & (speed < 1e150)
        if torch.is_grad_enabled():
            # Once more, away from overflow, whose gradient would be NaN.
            speed = (self.sign * self.activation(self.sign * size.where(tame, 1))).where(tame, speed)
        return size / speed.clamp(1e-150, 1e150)

    def _integral(self, low: Tensor, high: Tensor) -> Tensor:
        half = (high - low) / 2
        points = torch.stack([low + half * (1 + node) for node in _NODES.tolist()], -1)
        return half * (self._slowness(points) @ torch.from_numpy(_WEIGHTS).to(points))

    def _refine(self, edges: Tensor) -> Tensor:
        """Halve the cells in which F has a kink or changes fast."""
        high, low, found = edges[:-1], edges[1:], [edges]
        for _ in range(30):
            middle = (high + low) / 2
            whole, halves = self._integral(low, high), self._integral(low, middle) + self._integral(middle, high)
            simpson = (self._slowness(low) + 4 * self._slowness(middle) + self._slowness(high)) * (high - low) / 6
            scale = halves / (high - low)
            rough = ((whole - halves).abs() > 1e-12 * scale) | ((simpson - halves).abs() > 1e-9 * scale)
            rough &= scale > 1e-30
            if not rough.any() or sum(map(len, found)) > _MAX_CELLS:
                break
            found.append(middle[rough])
            high, low = torch.cat([high[rough], middle[rough]]), torch.cat([middle[rough], low[rough]])
        return torch.cat(found).sort(descending=True).values

    def time(self, u: Tensor) -> Tensor:
        cell = torch.searchsorted(-self.edges, -u.detach(), right=True).clamp(1, len(self.edges) - 1) - 1
        return self.times[cell] + self._integral(u, self.edges[cell])

    def position(self, time: Tensor) -> Tensor:
        """The u at which Θ(u) = time, by Newton's method within its cell; −inf past the end of the table."""
        position = torch.full_like(time, -math.inf)
        moving = time < self.times[-1]
        time = time[moving]
        cell = torch.searchsorted(self.times.detach(), time.detach(), right=True) - 1
        high, low = self.edges[cell], self.edges[cell + 1]
        left = time - self.times[cell]
        with torch.no_grad():
            u = high + (low - high) * left / (self.times[cell + 1] - self.times[cell])
            for _ in range(2):
                u = (u + (self._integral(u, high) - left) / self._slowness(u)).clamp(low, high)
            slowness = self._slowness(u)
        # The last step carries the gradient, by the implicit function theorem.
        u = u + (self._integral(u, high) - left) / slowness
        return position.masked_scatter(moving, u + (u.clamp(low, high) - u).detach())


class TimeMap:
    """e(τ) for de/dτ = −F(e) from real starts e₀. Use it only if `valid`."""

    def __init__(self, activation: Callable[[Tensor], Tensor], start: Tensor) -> None:
        self.start = start.double()
        top = self.start.detach().abs().max()
        self.branches = [_Branch(activation, sign, top) for sign in (1.0, -1.0)]
        self.valid = all(branch.valid for branch in self.branches)
        self._origin = self.start.abs().clamp(min=math.exp(self.branches[0].bottom + _DEPTH / 2)).log()
        self._negative = self.start < 0
        if self.valid:
            above, below = (branch.time(self._origin) for branch in self.branches)
            self._times = torch.where(self._negative, below, above)

    def __call__(self, elapsed: Tensor, rows: Any = slice(None)) -> Tensor:
        """The errors after times τ that broadcast with the starts, or with some `rows` of them."""
        start, negative, time = self.start[rows], self._negative[rows], self._times[rows] + elapsed
        position = torch.zeros_like(time)
        for branch, own in zip(self.branches, (~negative, negative), strict=True):
            own = own.expand(time.shape)
            position = position.masked_scatter(own, branch.position(time[own]))
        # The position comes from one Newton step at the answer, whose second derivative is not that of the law.
        position = first_order_only(position, "The closed form of a nonlinear law")
        return torch.where(elapsed > 0, start * (position - self._origin[rows]).exp(), start)
