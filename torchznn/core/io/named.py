"""Named values from a file: a problem's matrices, a network's weights, a set of settings."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torchznn.core.errors import InputError
from torchznn.core.io.files import MAX_YAML_BYTES, PathLike, read_arrays, read_yaml
from torchznn.core.io.text import read_text

WORKSPACE_SUFFIXES = (".npz", ".mat")
NO_VALUE = ("", "~", "null", "none")


def is_workspace(path: PathLike) -> bool:
    """Whether a file holds arrays. Such files are often a whole session, with variables that nobody asked for."""
    return Path(str(path)).suffix.lower() in WORKSPACE_SUFFIXES


def read_named(path: PathLike) -> dict[str, Any]:
    """The entries of a YAML or JSON file as text and lists of text, or those of an .npz or .mat file as arrays.

    An array that holds one piece of text becomes that text.
    """
    if not is_workspace(path):
        return read_yaml(path)
    arrays = read_arrays(path)
    return {key: x.item() if x.dtype.kind == "U" and x.size == 1 else x for key, x in arrays.items()}


def refuse_other_notations(file: Path) -> None:
    """MATLAB's [1 -2] and the decimal commas of [1,5, 2] are valid YAML for another matrix."""
    for number, line in enumerate(read_text(file, limit=MAX_YAML_BYTES).splitlines(), 1):
        for row in re.findall(r"\[([^][\"']*)\]", line.partition("#")[0]):
            if "," not in row and re.search(r"[\w).] +[+-][\w(.]", row):
                raise InputError(
                    f"{file}, line {number}: [{row}] could be one entry or several. Put commas between entries, and "
                    "spaces on both sides of a plus or a minus."
                )
            if re.search(r"\d,\d", row) and re.search(r"[,;] ", row):
                raise InputError(
                    f"{file}, line {number}: [{row}] may hold decimal commas. Write decimals with a point, and put a "
                    "space after each comma."
                )


def has_value(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and value.lower() in NO_VALUE)


def pick(
    found: Mapping[str, Any],
    names: Collection[str],
    source: PathLike,
    *,
    needed: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
    ignore_others: bool = False,
) -> dict[str, Any]:
    """The entries of `found` that have a value, under their proper names. Capitals do not matter.

    Args:
        found: what a file or a config holds.
        names: the proper names.
        source: what messages call the file.
        needed: the names that must have a value.
        aliases: other spellings, each with its proper name.
        ignore_others: pass over unknown entries, which are otherwise refused. `b` is then one, if `B` is there too.

    >>> pick({"w": [[0]], "theta": "~"}, ["weights", "theta"], "net.yaml", aliases={"W": "weights"})
    {'weights': [[0]]}
    """
    spellings = {**{name: name for name in names}, **(aliases or {})}
    by_lower_case = {spelling.lower(): spelling for spelling in spellings}
    keys: dict[str, str] = {}
    for key in found:
        spelling = by_lower_case.get(key.strip().lower())
        if spelling is None and not ignore_others:
            raise _unknown(key, names, source)
        if spelling is None or (ignore_others and key != spelling and spelling in found):
            continue
        name = spellings[spelling]
        if name in keys:
            raise InputError(f"{source} gives {name} twice, as {keys[name]} and as {key}; keep one.")
        keys[name] = key
    picked = {name: found[key] for name, key in keys.items() if has_value(found[key])}
    for name in needed:
        if name not in picked:
            held = ", ".join(key for key, value in found.items() if has_value(value)) or "nothing"
            raise InputError(f"{source} has no {name}; it holds {held:.300}. It needs {', '.join(needed)}.")
    return picked


def _unknown(key: str, names: Collection[str], source: PathLike) -> InputError:
    hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, names, 1))
    return InputError(f"{source} has the unknown entry {key!r:.80}.{hint} Choose from {', '.join(names)}.")
