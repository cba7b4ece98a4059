"""How much each coordinate of a target counts where the arm cannot meet them all."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, choice

#: Coordinates with at least this share of the largest weight lead: they are met first, and `tolerance` judges them.
LEADING = 0.5
# A smaller share counts as this one. It costs the leading coordinates a millionth of its own error.
_LEAST = 1e-3
_PARTS = ("position", "orientation")


def relative_weights(weights: Any, rows: int) -> tuple[float, ...] | None:
    """One weight for each of `rows` coordinates, the largest being 1; None if all are equal."""
    if weights is None:
        return None
    given = weights
    if isinstance(weights, Mapping):
        named = {choice(key, "A key of weights", _PARTS): value for key, value in weights.items()}
        weights = [named.get(part, 1.0) for part in _PARTS[: 2 if rows == 6 else 1]]
    values = as_tensor(weights, "weights", real=True).double().numpy(force=True)
    if values.shape == (1,) or (rows == 6 and values.shape == (2,)):
        values = values.repeat(rows // len(values))
    if values.shape != (rows,) or values.min() < 0 or values.max() == 0:
        forms = "a pair for the position and the orientation, or 6 numbers" if rows == 6 else f"{rows} numbers"
        raise InputError(f"For this target, weights must be {forms}, not negative and not all 0; got {given!r:.80}.")
    shares = values / values.max()
    return None if (shares == 1).all() else tuple(np.where(shares > 0, shares.clip(_LEAST), 0).tolist())
