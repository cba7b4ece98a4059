"""Predicting a sequence one sample ahead, and starting afresh where it jumps."""

import math

import numpy as np
import torch
from scipy.special import binom
from torch import Tensor

# A miss this many times the recent ones is a jump, unless the prediction still beats holding the last value
# by the factor _LEAD. A lost sample has the factor 2.
_JUMP = 10.0
_LEAD = 3.0


class Predictor:
    """Predicts values shaped like `like`, (members, 1, entries), each member by itself.

    The prediction is the polynomial of `order` coefficients that fits the samples since the last jump, each
    older one weighted by another factor `decay`. In steady state the miss E then obeys (z − decay)^order E = 0.
    The polynomial is kept as its backward differences; the bookkeeping is a few numbers and stays on the host.
    """

    def __init__(self, like: Tensor, order: int, decay: float) -> None:
        members, _, entries = like.shape
        self.order, self.decay = order, decay
        self.differences = like.new_zeros(members, order, entries)
        self.last = self.prediction = self._weights = self.differences[:, :1]
        self.miss: list[float] = []
        self.restarts = 0
        # One sample later, each backward difference is the sum of itself and the higher ones.
        self._shift = like.new_ones(members, order, order).triu()
        self._count, self._youngest = 0, 0
        self._born = [0] * members
        # The size of the recent misses, and the size to expect of the next while the order builds up.
        self._level, self._early = [0.0] * members, [math.inf] * members
        # The level outlasts the fit's memory, so that the steps of quantised data come to count as noise.
        self._relaxation = max(0.97, decay ** (1 / 8))
        self._moments = np.zeros((members, order, order))

    def update(self, value: Tensor) -> bool:
        """Take a sample and renew `prediction`. If the sample is not finite, change nothing and return False."""
        # A complex past cannot be made real, so real samples join it.
        if self.last.is_complex():
            value = value.to(value.dtype.to_complex())
        moved = value.dtype != self.last.dtype or value.device != self.last.device
        correction = value - (self.prediction.to(value) if moved else self.prediction)
        miss = _norms(correction)
        if not math.isfinite(sum(miss)):
            return False
        if moved:
            past = self.differences, self.last, self.prediction, self._shift, self._weights
            self.differences, self.last, self.prediction, self._shift, self._weights = (x.to(value) for x in past)
        self.miss = miss if self._count else []
        if jumped := self._find_jumps(value):
            self.restarts += len(jumped)
            self._youngest, self._moments[jumped] = self._count, 0
            self.differences = self.differences.index_fill(0, torch.tensor(jumped, device=value.device), 0)
            correction = value - self.differences[:, :1]
        if self.decay or self._count - self._youngest < self.order:
            self._weights = torch.from_numpy(self._fit()).to(value)
        self.differences = self._shift.bmm(self.differences.addcmul(self._weights, correction))
        self.last, self.prediction = value, self.differences.narrow(1, 0, 1)
        self._count += 1
        return True

    def _find_jumps(self, value: Tensor) -> list[int]:
        jumped: list[int] = []
        changes: list[float] = []
        paces: list[float] = []
        for member, miss in enumerate(self.miss):
            age, level = self._count - self._born[member], self._level[member]
            sudden = miss > _JUMP * max(level, self._early[member])
            if sudden and not changes:
                changes, paces = _norms(value - self.last), _norms(self.prediction - self.last)
            if sudden and _LEAD * miss > changes[member]:
                jumped.append(member)
                self._born[member] = self._count
                # The held solution will miss by the data's pace. Three jumps in a row are a new pace.
                self._early[member] = miss if age == 1 else paces[member]
                # Low enough to see the data jump back.
                self._level[member] = self.decay * level + miss / (3 * _JUMP)
            elif age < self.order:
                self._early[member] = miss
            else:
                self._early[member], self._level[member] = 0.0, max(miss, self._relaxation * level)
        return jumped

    def _fit(self) -> np.ndarray:
        """The share of the newest miss that goes to each backward difference, (members, order, 1)."""
        age, degrees = self._count - np.array(self._born)[:, None], np.arange(self.order)
        weights = (degrees <= age).astype(float)
        if self.decay:
            basis = binom(age, degrees) * (-1.0) ** degrees * self.decay ** (age / 2)
            self._moments += basis[:, :, None] * basis[:, None]
            fitted = age[:, 0] >= self.order
            weights[fitted] = np.linalg.inv(self._moments[fitted])[:, 0]
        return weights[:, :, None]


def _norms(values: Tensor) -> list[float]:
    return torch.linalg.vector_norm(values, dim=(1, 2)).tolist()
