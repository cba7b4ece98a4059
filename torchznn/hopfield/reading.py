"""A user's own weights, thresholds and patterns, from files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, existing_file, read_arrays, read_yaml
from torchznn.core.io.table import read_matrix
from torchznn.core.tensors import choice
from torchznn.hopfield.states import as_states

_NAMES = {"weights": ("weights", "w"), "thresholds": ("thresholds", "threshold", "theta")}


def _keys(found: dict[str, Any], file: Path) -> dict[str, str]:
    """What the file calls the weights and the thresholds, as far as it has them."""
    keys = {}
    for name, spellings in _NAMES.items():
        matches = [key for key in found if key.strip().lower() in spellings]
        if len(matches) > 1:
            raise InputError(f"{file} gives the {name} twice, as {matches[0]} and {matches[1]}; keep one.")
        if matches:
            keys[name] = matches[0]
    return keys


def _as_stored(file: Path, key: str | None, stored: np.ndarray) -> np.ndarray:
    # Numbers that were rounded to float32 must say so, or their rounding would break ties.
    return read_matrix(file, key).astype(np.float32 if stored.dtype == np.float32 else np.float64)


def read_network(path: PathLike, name: str | None = None) -> dict[str, Any]:
    """The weights and, if the file has them, the thresholds. `name` picks the weights among several arrays."""
    file = existing_file(path)
    suffix = file.suffix.lower()
    if suffix in (".yaml", ".yml", ".json"):
        content = read_yaml(file)
        keys = _keys(content, file)
        if "weights" not in keys or len(keys) < len(content):
            raise InputError(f"{file} must hold weights, and perhaps thresholds; it holds {', '.join(content):.300}.")
        return {part: content[key] for part, key in keys.items() if content[key] not in ("", "~", "null")}
    if suffix not in (".npz", ".mat"):
        weights = read_matrix(file)
        return {"weights": _as_stored(file, None, np.load(file, mmap_mode="r")) if suffix == ".npy" else weights}
    arrays = read_arrays(file)
    keys = _keys(arrays, file)
    others = [key for key in arrays if key != keys.get("thresholds")]
    keys["weights"] = name or keys.get("weights", others[0] if len(others) == 1 else "")
    if keys["weights"] not in arrays:
        raise InputError(
            f"{file} holds {', '.join(arrays):.300}; say with name= (hopfield.name= in a command) which is the weights."
        )
    found = {part: _as_stored(file, key, arrays[key]) for part, key in keys.items()}
    # MATLAB stores numbers and vectors as matrices.
    return {part: x.squeeze() if part == "thresholds" else x for part, x in found.items()}


def read_patterns(path: PathLike, name: str | None = None, layout: str | None = None) -> Tensor:
    """Patterns of ±1 as (P, n), or as (P, height, width) if they are pictures. 0 and 1 stand for −1 and +1.

    Args:
        path: a table, or an .npy, .npz or .mat file.
        name: which of a file's arrays to take.
        layout: "rows" or "columns", whichever are the patterns; needed only where the shape leaves that open.

    >>> _ = open("patterns.txt", "w").write("0 1 1\\n1 1 0\\n")
    >>> tz.hopfield.read_patterns("patterns.txt").tolist()
    [[-1.0, 1.0, 1.0], [1.0, 1.0, -1.0]]
    """
    file = existing_file(path)
    values = torch.from_numpy(np.atleast_2d(read_matrix(file, name)))
    size = " x ".join(map(str, values.shape))
    if values.ndim > 3:
        raise InputError(f"{file} holds a {size} array; patterns are (P, n) or (P, height, width).")
    if layout is None and (len(values) > values[0].numel() or (values.ndim == 3 and file.suffix.lower() == ".mat")):
        raise InputError(
            f"{file} holds a {size} array, which may list its patterns along the first or the last axis. "
            "Say layout=rows for the first or layout=columns for the last; in a command, hopfield.layout=columns."
        )
    if choice(layout or "rows", "hopfield.layout", ("rows", "columns")) == "columns":
        values = values.movedim(-1, 0)
    return as_states(2 * values - 1 if ((values == 0) | (values == 1)).all() else values, str(file))
