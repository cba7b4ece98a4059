"""Telling where a derivative of a run would be wrong."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# A jump keeps its height through this many zooms.
_ZOOMS = 5
_ROUNDINGS = 1000


@torch.no_grad()
def jumps_within(function: Callable[[np.ndarray], Tensor], places: np.ndarray) -> bool:
    """Whether an entry of a function (P, ...) of `places` (P,) jumps, by zooming in on its largest step."""
    height = 0.0
    for _ in range(_ZOOMS):
        values = function(places).flatten(1)
        steps = values.diff(dim=0).abs()
        largest, gaps = steps.max(0)
        rounding = _ROUNDINGS * torch.finfo(values.dtype).eps * values.abs().max()
        largest = largest * ((2 * largest > steps.sum(0)) & (largest > rounding))
        if not float(largest.max()) > height / 2:
            return False
        gap, height = int(gaps[largest.argmax()]), float(largest.max())
        places = np.linspace(places[gap], places[gap + 1], len(places))
    return True
