"""Waypoints for an arm from a table."""

import math
import re
import unicodedata
import warnings

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from torchznn.control.arm import Waypoints, poses
from torchznn.core.errors import InputError
from torchznn.core.tables import Table, read_table

_LENGTHS = {"m": 1.0, "cm": 1e-2, "mm": 1e-3}
_ANGLES = {"rad": 1.0, "deg": math.pi / 180, "°": math.pi / 180}
_TIMES = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "min": 60.0}
_QUATERNION, _EULER = ("qx", "qy", "qz", "qw"), ("roll", "pitch", "yaw")
# Each column that is read, and the units that its header may name.
_UNITS: dict[str, dict[str, float]] = {
    **dict.fromkeys(("t", "time"), _TIMES),
    **dict.fromkeys("xyz", _LENGTHS),
    **dict.fromkeys(_EULER, _ANGLES),
    **{name: {"1": 1.0} for name in _QUATERNION},
}


def read_waypoints(path: str, duration: float) -> Waypoints:
    """The path through the rows of a table. Without a column of times they are spread evenly over `duration`."""
    table = read_table(path)
    columns = _columns(table)
    for note in table.notes:
        warnings.warn(note, stacklevel=2)
    if table.length([index for index, _ in columns.values()]) < 2:
        raise InputError(f"{table.file} holds one waypoint, and a path needs two or more.")

    def read(*names: str) -> np.ndarray:
        if missing := [name for name in names if name not in columns]:
            raise InputError(
                f"{table.file} needs the columns {', '.join(names)}, and has no {missing[0]}. {table.listing()}"
            )
        reader = table.times if names == ("t",) else table.numbers
        values = np.column_stack([reader(columns[name][0]) * columns[name][1] for name in names])
        if not (good := np.isfinite(values)).all():
            row, column = np.argwhere(~good)[0]
            raise InputError(f"{table.file}, {table.place(row)}: {names[column]} must be a finite number.")
        return values

    rotation = None
    if columns.keys() & set(_QUATERNION):
        turns = read(*_QUATERNION)
        if (bad := np.abs(np.linalg.norm(turns, axis=1) - 1) > 0.02).any():
            raise InputError(f"{table.file}, {table.place(int(bad.argmax()))}: qw, qx, qy, qz must have length 1.")
        rotation = Rotation.from_quat(turns)
    elif columns.keys() & set(_EULER):
        angles = read(*_EULER)
        if any(np.abs(angles[:, i]).max() > 4 * math.pi for i, name in enumerate(_EULER) if columns[name][1] == 1):
            raise InputError(f"The angles in {table.file} look like degrees. If so, head them 'roll (deg)' and so on.")
        rotation = Rotation.from_euler("xyz", angles)
    points = torch.from_numpy(read(*("xyz" if "z" in columns or rotation is not None else "xy")))
    times = read("t")[:, 0] if "t" in columns else np.linspace(0, duration, len(points))
    if (backwards := np.diff(times) <= 0).any():
        raise InputError(
            f"{table.file}, {table.place(int(backwards.argmax()) + 1)}: the time must increase from row to row."
        )
    return Waypoints(
        times, points if rotation is None else poses.make_pose(torch.from_numpy(rotation.as_matrix()), points)
    )


def _columns(table: Table) -> dict[str, tuple[int, float]]:
    """For each name that the table has, its column and the factor to metres, radians or seconds."""
    if all(name.isdecimal() for name in table.names) or len({labels[-1] for labels in table.labels}) == 1:
        if len(table.names) != 4:
            raise InputError(
                f"{table.file} has {len(table.names)} columns without names, and only four are read as t, x, y, z. "
                "Name them: t, x, y, z, and perhaps qw, qx, qy, qz or roll, pitch, yaw."
            )
        return {name: (index, 1.0) for index, name in enumerate("txyz")}
    columns, unused = {}, []
    for index, labels in enumerate(table.labels):
        labels = [unicodedata.normalize("NFKC", label) for label in labels]
        # A unit stands after the name, as in x (mm) or x_mm, or in a row of its own.
        words = [re.findall(r"[^\s_()\[\]/]+", label.lower()) for label in dict.fromkeys(labels)]
        first = next((row for row, parts in enumerate(words) if parts and parts[0] in _UNITS), len(words))
        name, *units = [word for parts in words[first:] for word in parts if word != "-"] or [""]
        if not name or (units and not re.search(r"[(\[]", "".join(labels)) and units[0] not in _UNITS[name]):
            unused += [] if labels[0].isdecimal() else [labels[0]]
            continue
        if units and units[0] not in _UNITS[name]:
            raise InputError(f"{table.file} gives {name} in {units[0]!r:.40}; use {' or '.join(_UNITS[name])}.")
        if (key := "t" if name == "time" else name) in columns:
            raise InputError(f"{table.file} has two columns for {key}; keep one.")
        columns[key] = index, _UNITS[name][units[0]] if units else 1.0
    if not columns.keys() >= {"x", "y"}:
        raise InputError(f"{table.file} needs columns named t, x, y and z. {table.listing()}")
    if unused:
        warnings.warn(f"The columns {', '.join(unused):.300} of {table.file} are not used.", stacklevel=3)
    return columns
