"""Waypoints for an arm from a table."""

import math
import re
import unicodedata
import warnings

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from torchznn.control.arm.geometry import poses
from torchznn.core.errors import InputError
from torchznn.core.io.columns import Table
from torchznn.core.io.dialect import Dialect
from torchznn.core.io.files import PathLike
from torchznn.core.io.table import CONVINCING_ROWS, read_table

_LENGTHS = {"m": 1.0, "cm": 1e-2, "mm": 1e-3}
_ANGLES = {"rad": 1.0, "deg": math.pi / 180}
_TIMES = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0}
_QUATERNION, _EULER = ("qx", "qy", "qz", "qw"), ("roll", "pitch", "yaw")
_NAMES = "t, x, y, z, and perhaps qw, qx, qy, qz or roll, pitch, yaw"
# Each column that is read, and the units that its header may name.
_UNITS: dict[str, dict[str, float]] = {
    "t": _TIMES,
    **dict.fromkeys("xyz", _LENGTHS),
    **dict.fromkeys(_EULER, _ANGLES),
    **{name: {"1": 1.0} for name in _QUATERNION},
}
# Other spellings of a header's words. U+FFFD is what is left of the degree sign of a file that is not UTF-8.
_SPELLINGS = {
    r"pos(ition)?|-": "",
    r"time(stamp)?": "t",
    r"q ([wxyz])": r"q\1",
    r"sec(ond)?s?": "s",
    r"met(er|re)s?": "m",
    r"millimet(er|re)s?": "mm",
    r"radians?": "rad",
    r"degrees?|°|\ufffd": "deg",
}
# A path without these would be another path, so a column that may hold them cannot be passed over.
_LOOKALIKES = {
    ("t",): r"time|stamp|\bt\b|^(m?s|dt|duration)\b",
    ("z",): r"\b[pt]?z\b|height",
    _EULER + _QUATERNION: r"roll|pitch|yaw|rot|quat|orient|^(r ?[xyz]|q[0-4wxyz]|[abcw])\b",
}


def read_waypoints(path: PathLike, duration: float, dialect: Dialect) -> tuple[np.ndarray, torch.Tensor]:
    """The times and the targets in a table. Without a column of times they are spread evenly over `duration`."""
    table = read_table(path, dialect)
    columns = _columns(table)
    for note in table.notes:
        warnings.warn(note, stacklevel=2)
    if table.cut in [index for index, _ in columns.values()] and len(table.cells[0]) > CONVINCING_ROWS:
        warnings.warn(f"{table.file} ends without a line break, and its last number looks cut short.", stacklevel=2)
    if table.length([index for index, _ in columns.values()]) < 2:
        raise InputError(f"{table.file} holds one waypoint, and a path needs two or more.")

    def read(*names: str) -> np.ndarray:
        if missing := [name for name in names if name not in columns]:
            raise InputError(
                f"{table.file} needs the columns {', '.join(names)}, and has no {missing[0]}. {table.listing()}"
            )
        reader = table.times if names == ("t",) else table.numbers
        values = np.column_stack([reader(columns[name][0]) * (columns[name][1] or 1.0) for name in names])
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
        if columns["yaw"][1] is None and np.abs(angles).max() > 6.3:
            raise InputError(f"The angles in {table.file} look like degrees. Head them 'roll (deg)' or 'roll (rad)'.")
        rotation = Rotation.from_euler("xyz", angles)
    points = torch.from_numpy(read(*("xyz" if "z" in columns or rotation is not None else "xy")))
    times = read("t")[:, 0] if "t" in columns else np.linspace(0, duration, len(points))
    if (backwards := np.diff(times) <= 0).any():
        raise InputError(
            f"{table.file}, {table.place(int(backwards.argmax()) + 1)}: the time must increase from row to row."
        )
    if rotation is None:
        return times, points
    return times, poses.make_pose(torch.from_numpy(rotation.as_matrix()), points)


def _words(label: str) -> list[str]:
    text = " ".join(re.findall(r"[^\s_.()\[\]/]+", unicodedata.normalize("NFKC", label).lower()))
    for spelling, word in _SPELLINGS.items():
        text = re.sub(rf"(?<!\S)(?:{spelling})(?!\S)", word, text)
    return text.split()


def _columns(table: Table) -> dict[str, tuple[int, float | None]]:
    """For each name that the table has, its column and, if it names a unit, the factor to m, rad or s."""
    if table.has_lost_names:
        raise InputError(f"{table.file}: {table.advice}")
    if all(name.isdecimal() for name in table.names) or len({labels[-1] for labels in table.labels}) == 1:
        if len(table.names) != 4:
            raise InputError(
                f"{table.file} has {len(table.names)} columns without names, and only four are read as t, x, y, z. "
                f"Name them: {_NAMES}."
            )
        return {name: (index, None) for index, name in enumerate("txyz")}
    columns: dict[str, tuple[int, float | None]] = {}
    unused = []
    for index, labels in enumerate(table.labels):
        # A unit stands after the name, as in x (mm) or x_mm, or in a row of its own.
        words = [_words(label) for label in dict.fromkeys(labels)]
        first = next((row for row, parts in enumerate(words) if parts and parts[0] in _UNITS), len(words))
        name, *units = [word for parts in words[first:] for word in parts] or [""]
        if not name or (units and not re.search(r"[(\[（]", "".join(labels)) and units[0] not in _UNITS[name]):
            unused += [] if labels[0].isdecimal() else [labels[0]]
            continue
        if units and units[0] not in _UNITS[name]:
            raise InputError(f"{table.file} gives {name} in {units[0]!r:.40}; use {' or '.join(_UNITS[name])}.")
        if name in columns:
            raise InputError(f"{table.file} has two columns for {name}; keep one.")
        columns[name] = index, _UNITS[name][units[0]] if units else None
    if not columns.keys() >= {"x", "y"}:
        raise InputError(f"{table.file} needs columns named t, x, y and z. {table.listing()}")
    _require_clear(table, columns, unused)
    if unused:
        warnings.warn(f"The columns {', '.join(unused):.300} of {table.file} are not used.", stacklevel=3)
    return columns


def _require_clear(table: Table, columns: dict[str, tuple[int, float | None]], unused: list[str]) -> None:
    for names, pattern in _LOOKALIKES.items():
        doubtful = [label for label in unused if re.search(pattern, " ".join(_words(label)))]
        if doubtful and columns.keys().isdisjoint(names):
            raise InputError(
                f"The column {doubtful[0]!r:.80} of {table.file} may belong to the path, but has none of the names "
                f"{_NAMES}. Rename it, or remove it."
            )
    for names in (("x", "y", "z"), _EULER):
        factors = {columns[name][1] for name in names if name in columns}
        if None in factors and factors - {None, 1.0}:
            raise InputError(f"{table.file} names a unit for only some of {', '.join(names)}; name it for each.")
