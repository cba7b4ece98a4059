"""Whether values that were needed anyway show a function to be smooth, which spares it the search for jumps."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real
from torchznn.core.modes import constant, to_numpy
from torchznn.core.signals.scan import ORDER
from torchznn.core.signals.trace import TOLERANCE, mixing

# An entry is measured by its own size, but by no less than this share of the largest, as it may be rounding residue.
_LEAST_SHARE = 1e-7
_ROUNDINGS = 30


@functools.lru_cache(maxsize=16)
def _mixing(first: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return constant(mixing(first + count)[first:], dtype, device)


class Smoothness:
    """Collects the values of some signals, a chunk of times after another, as one number for each time.

    `eps` is the relative rounding error of the values.
    """

    def __init__(self, eps: float) -> None:
        self.eps = eps
        self._weights: list[Tensor] = []
        self._prints: list[Tensor] = []

    def add(self, values: Sequence[Tensor]) -> None:
        """The values (T, ...) of each signal at the next times."""
        flat = [as_real(value.detach()).reshape(len(value), -1) for value in values]
        if not self._weights:
            self.eps = max(self.eps, *(torch.finfo(part.dtype).eps for part in flat))
            for part in flat:
                self._weights.append(self._weigh(part))
        self._prints.append(functools.reduce(torch.add, map(torch.mv, flat, self._weights)))

    def _weigh(self, values: Tensor) -> Tensor:
        sizes = values[:: max(len(values) // 4, 1)].abs().amax(0)
        # The weights go on from the last signal's, or opposite jumps of two signals would cancel.
        mixed = _mixing(sum(map(len, self._weights)), len(sizes), sizes.dtype, sizes.device)
        return mixed / sizes.add_(_LEAST_SHARE * sizes.max() + 1e-30)

    def holds(self, times: np.ndarray) -> bool:
        """Whether every nine neighbours of the `times` lie on a polynomial, for the range of the values."""
        prints = to_numpy(torch.cat(self._prints)).astype(float)
        if len(prints) != len(times) or len(times) <= ORDER:
            return False
        # The divided differences are measured by those of a sequence of ±1, whatever the spacing.
        table = np.stack([prints, 1 - 2 * (np.arange(len(times)) % 2)])
        places = (times - times[0]) / (times[-1] - times[0])
        for order in range(1, ORDER + 1):
            table = (table[:, 1:] - table[:, :-1]) / (places[order:] - places[:-order])
        low, high = np.sort(prints)[[len(prints) // 20, -1 - len(prints) // 20]]
        rounding = _ROUNDINGS * self.eps * sum(map(len, self._weights))
        return bool((np.abs(table[0] / table[1]) <= TOLERANCE * (high - low) + rounding).all())
