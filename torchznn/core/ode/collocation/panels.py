"""Neighbouring panels of time, and a solution that is a polynomial on each of them."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real, from_real
from torchznn.core.ode.collocation.basis import Basis


def combine(matrix: Tensor, values: Tensor) -> Tensor:
    """A real `matrix` (..., P, Q) applied along the second dimension of `values` (K, Q, ...)."""
    real = as_real(values)
    combined = matrix @ real.reshape(*real.shape[:2], -1)
    return from_real(combined.view(*combined.shape[:2], *real.shape[2:]), values)


@dataclass(frozen=True, eq=False)
class Panels:
    """K panels between `edges` (K + 1,), each with the s nodes of `basis`.

    *Values* on them are (K, s + 1, ...): at each panel's start and nodes. *Slopes* are (K, s, ...): at the nodes.
    """

    edges: np.ndarray
    basis: Basis

    def __len__(self) -> int:
        return len(self.edges) - 1

    @functools.cached_property
    def times(self) -> np.ndarray:
        """Those of all nodes, (K·s,)."""
        times = self.edges[:-1, None] + np.diff(self.edges)[:, None] * self.basis.nodes
        times[:, -1] = self.edges[1:]
        return times.ravel()

    @functools.cached_property
    def widths(self) -> Tensor:
        return torch.from_numpy(np.diff(self.edges)).to(self.basis.integration)

    def first(self, count: int) -> "Panels":
        return Panels(self.edges[: count + 1], self.basis)

    def by_panel(self, at_nodes: Tensor) -> Tensor:
        """(K, s, ...) from (K·s, ...), or from (1, ...) for something constant."""
        return at_nodes.expand(len(self.times), *at_nodes.shape[1:]).unflatten(0, (len(self), self.basis.degree))

    def slopes(self, values: Tensor) -> Tensor:
        """The derivative of each panel's polynomial at its nodes."""
        # Rises from the start are differentiated, so that a large constant part adds no rounding error.
        rises = values[:, 1:] - values[:, :1]
        return combine(self.basis.differentiation[1:, 1:] / self.widths[:, None, None], rises)


@dataclass(frozen=True, eq=False)
class Piecewise:
    """A continuous function that is a polynomial on each of its `panels`, held by its `values` (K, s + 1, ...)."""

    panels: Panels
    values: Tensor

    @property
    def stop(self) -> float:
        return float(self.panels.edges[-1])

    @property
    def last(self) -> Tensor:
        """The value at `stop`."""
        return self.values[-1, -1]

    def __call__(self, times: np.ndarray) -> Tensor:
        """The values (T, ...) at increasing times. Outside its panels the function is held constant."""
        owners, places = self.locate(times)
        # Each panel's times are cut into groups of one size, so that one batched product serves them all.
        size = max(1, len(times) // len(self.panels))
        rank = np.arange(len(times)) - np.searchsorted(owners, owners)
        opens = rank % size == 0
        slots = (np.cumsum(opens) - 1) * size + rank % size
        weights = np.zeros((int(opens.sum()) * size, self.panels.basis.degree + 1))
        weights[slots] = self.panels.basis.weights_at(places)
        grouped = torch.from_numpy(weights).to(self.panels.basis.integration).view(-1, size, weights.shape[1])
        values = combine(grouped, self.values.index_select(0, self._index(owners[opens])))
        return values.flatten(0, 1).index_select(0, self._index(slots))

    def locate(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The panel of each time, and its place in [0, 1] there."""
        edges = self.panels.edges
        owners = np.searchsorted(edges[1:-1], times, side="right")
        places = (times - edges[owners]) / (edges[owners + 1] - edges[owners])
        return owners, places.clip(0, 1)

    def _index(self, index: np.ndarray) -> Tensor:
        return torch.from_numpy(index).to(self.values.device)

    def join(self, later: "Piecewise") -> "Piecewise":
        """This function, continued by one that begins at its `stop`."""
        edges = np.concatenate([self.panels.edges, later.panels.edges[1:]])
        return Piecewise(Panels(edges, self.panels.basis), torch.cat([self.values, later.values]))

    def since(self, time: float) -> "Piecewise":
        """Without the panels that end before `time`."""
        first = int(np.searchsorted(self.panels.edges[1:-1], time))
        return Piecewise(Panels(self.panels.edges[first:], self.panels.basis), self.values[first:])
