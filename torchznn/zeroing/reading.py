"""A user's own A Y C = B, from formulas in YAML or from samples in .npz or .mat."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, existing_file, read_arrays
from torchznn.core.io.named import is_workspace, pick, read_named, refuse_other_notations
from torchznn.core.signals.convert import as_signal
from torchznn.core.signals.formula import Formula
from torchznn.core.signals.sampled import Sampled


def _time_first(name: str, array: np.ndarray, length: int, matlab: bool, file: Path) -> np.ndarray:
    """(T, rows, columns), or (rows, columns) for a constant."""
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} in {file} must be an array of numbers, not text, cells or structs.")
    if array.ndim < 3 and name != "B" and array.size == max(array.shape, default=0) == length > 3:
        return array.reshape(-1, 1, 1)
    if array.ndim < 3:
        return array.reshape(-1, 1) if array.ndim < 2 else array
    axes = [axis for axis in (0, 2) if array.ndim == 3 and array.shape[axis] == length]
    if not axes:
        raise InputError(f"{name} in {file} has shape {array.shape}, but t has {length} times. Save it as (T, m, n).")
    if len(axes) == 2 and matlab and length > 1:
        raise InputError(
            f"{name} in {file} has shape {array.shape} and t has {length} times, so time could come first or last. "
            "Save one sample more or fewer."
        )
    return np.moveaxis(array, axes[0], 0)


def read_samples(path: PathLike, needed: Collection[str] = ("t", "A", "B")) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The times (T,), and those of A, B and C that the file has, each (T, rows, columns) or a constant matrix."""
    file = existing_file(path)
    arrays = pick(read_arrays(file), ("t", "A", "B", "C"), file, needed=needed, ignore_others=True)
    times = arrays.pop("t")
    if times.dtype.kind not in "iuf" or times.size != max(times.shape, default=0):
        raise InputError(f"t in {file} must be a vector of times; it has shape {times.shape} and type {times.dtype}.")
    matrices = {
        name: _time_first(name, x, times.size, file.suffix.lower() == ".mat", file) for name, x in arrays.items()
    }
    A, B = matrices["A"], matrices.get("B")
    # A right-hand side b(t) is saved as a table of vectors, which does not fit A as a constant.
    if B is not None and B.ndim == 2 and ("C" not in matrices or matrices["C"].shape[-1] == 1):
        rows = A.shape[-2]
        if B.shape == (rows, times.size) and B.shape[1] > 1 and (times.size == rows or times.size < 4):
            raise InputError(
                f"B in {file} is {rows} x {times.size}: a constant, or a vector for each time? Use (T, m, 1)."
            )
        if B.shape in ((times.size, rows), (rows, times.size)) and times.size > 1:
            matrices["B"] = (B if len(B) == times.size else B.T)[..., None]
    return times.ravel(), matrices


def read_coefficients(path: PathLike) -> dict[str, Any]:
    """A, B and perhaps C, from a YAML file of formulas, or in an .npz or .mat file of samples."""
    file = existing_file(path)
    if is_workspace(file):
        times, matrices = read_samples(path)
        return {k: Sampled(times, x, name=k) if x.ndim == 3 else x for k, x in matrices.items()}
    if file.suffix.lower() not in (".yaml", ".yml", ".json", ".txt"):
        raise InputError(f"{file} must be a .yaml file of formulas, or an .npz or .mat file of samples.")
    entries = pick(read_named(file), ("A", "B", "C", "breakpoints"), file, needed=("A", "B"))
    breakpoints = Formula(entries.pop("breakpoints", None) or ["0"], "breakpoints")(0.0).reshape(-1).tolist()
    refuse_other_notations(file)
    for name, rows in entries.items():
        if not isinstance(rows, list) or not rows or ";" in str(rows):
            raise InputError(f'{name} in {file} must be a list of rows, such as [["3 + cos(t)", 1], [0, "t"]].')
    return {name: as_signal(rows, name, breakpoints) for name, rows in entries.items()}
