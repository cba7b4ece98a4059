"""Move blocking: inputs that stay constant over several samples, so that a long horizon has few unknowns."""

import numpy as np
from numpy import ndarray
from scipy.optimize import brentq


def block_of_each_stage(blocks: tuple[int, ...] | int | None, stages: int) -> ndarray:
    """The number of the block that each stage belongs to. The last block holds to the end of the horizon."""
    if blocks is None:
        return np.arange(stages)
    ends = _growing_ends(blocks, stages) if isinstance(blocks, int) else np.cumsum(blocks)
    return np.searchsorted(ends[:-1], np.arange(stages), side="right")


def _growing_ends(blocks: int, stages: int) -> ndarray:
    """Blocks that fill the horizon, the first of one sample and each a constant factor longer than the last."""
    if blocks == 1:
        return np.array([stages])
    if blocks >= stages:
        return np.arange(1, stages + 1)
    powers = np.arange(blocks)
    growth = brentq(lambda factor: (factor**powers).sum() - stages, 1.0, stages ** (1 / (blocks - 1)))
    return np.floor(np.cumsum(growth**powers) + 1e-9).astype(int)
