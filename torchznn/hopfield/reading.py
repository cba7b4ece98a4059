"""A user's own weights, thresholds and patterns, from files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, existing_file, read_arrays
from torchznn.core.io.named import is_workspace, pick, read_named, refuse_other_notations
from torchznn.core.io.table import finite_numbers, read_matrix
from torchznn.core.tensors import choice
from torchznn.hopfield.states import as_states

_NAMES = ("weights", "thresholds")
_ALIASES = {"W": "weights", "threshold": "thresholds", "theta": "thresholds"}


def _from_workspace(file: Path, name: str | None) -> dict[str, np.ndarray]:
    arrays = read_arrays(file)
    if name is None:
        found = pick(arrays, _NAMES, file, aliases=_ALIASES, ignore_others=True)
    else:
        aliases = {alias: proper for alias, proper in _ALIASES.items() if proper == "thresholds"}
        found = pick(arrays, ["thresholds"], file, aliases=aliases, ignore_others=True)
    others = [array for array in arrays.values() if array is not found.get("thresholds")]
    if name in arrays:
        found["weights"] = arrays[name]
    elif name is None and len(others) == 1:
        found["weights"] = others[0]
    if "weights" not in found:
        raise InputError(
            f"{file} holds {', '.join(arrays):.300}; say with name= (hopfield.name= in a command) which is the weights."
        )
    # MATLAB stores numbers and vectors as matrices.
    if "thresholds" in found:
        found["thresholds"] = found["thresholds"].squeeze()
    return {part: finite_numbers(values, f"The array of {part} in {file}") for part, values in found.items()}


def read_network(path: PathLike, name: str | None = None) -> dict[str, Any]:
    """The weights and, if the file has them, the thresholds. `name` picks the weights among several arrays."""
    file = existing_file(path)
    suffix = file.suffix.lower()
    if suffix in (".yaml", ".yml", ".json"):
        refuse_other_notations(file)
        return pick(read_named(file), _NAMES, file, needed=["weights"], aliases=_ALIASES)
    if is_workspace(file):
        return _from_workspace(file, name)
    return {"weights": read_matrix(file, name)}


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
    values = torch.from_numpy(np.atleast_2d(read_matrix(file, name)).astype(np.float64))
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
