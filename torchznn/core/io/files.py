"""Reading and writing files: size limits, atomic writes, and plain data only."""

import contextlib
import math
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchznn.core.errors import InputError, TorchZNNError
from torchznn.core.io import matlab

PathLike = str | os.PathLike[str]

MAX_DATA_BYTES = 4 * 2**30
MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_VALUES = 1_000_000
MAX_YAML_DEPTH = 20


def existing_file(path: PathLike, limit: int = MAX_DATA_BYTES) -> Path:
    """The path of a file that exists, is not empty, and has at most `limit` bytes."""
    file = Path(str(path)).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {file}" + ("; that is a folder." if file.is_dir() else "."))
    size = file.stat().st_size
    if not size:
        raise InputError(f"{file} is empty.")
    require_size(file, size, limit)
    return file


def require_size(file: Path, size: int, limit: int = MAX_DATA_BYTES) -> None:
    if size > limit:
        raise InputError(f"{file} holds {size / 2**20:,.0f} MiB, and the limit is {limit / 2**20:,.0f} MiB.")


@contextlib.contextmanager
def reading(file: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parsing library raises into an error that names the file."""
    try:
        yield
    except TorchZNNError:
        raise
    except Exception as error:
        raise InputError(f"{file} cannot be read as {kind}: {' '.join(str(error).split()):.300}") from error


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once the block has finished without an error."""
    target = Path(path).expanduser()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """The named arrays of a .mat file or of an .npz file."""
    file = existing_file(path)
    if file.suffix.lower() == ".mat":
        return _matlab_arrays(file)
    with reading(file, "an .npz file of plain arrays"):
        with zipfile.ZipFile(file) as archive:
            require_size(file, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)


def _matlab_arrays(file: Path) -> dict[str, np.ndarray]:
    from scipy import sparse

    with reading(file, "a MATLAB file"):
        found = matlab.read_variables(file, allow=lambda size: require_size(file, size))
    require_size(file, sum(8 * math.prod(value.shape) for value in found.values() if sparse.issparse(value)))
    return {
        name: value.toarray() if sparse.issparse(value) else value
        for name, value in found.items()
        if not name.startswith("__")
    }


def read_yaml(path: PathLike) -> dict[str, Any]:
    """The mapping in a YAML or JSON file, with every scalar as text.

    YAML's own typing would read 1e-3 as text but 010 as 8, so callers parse numbers as formulas.
    """
    import yaml

    file = existing_file(path, MAX_YAML_BYTES)

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict:
            keys = [key.value for key, _ in node.value]
            if repeated := [key for index, key in enumerate(keys) if key in keys[:index]]:
                raise InputError(f"{file} gives {repeated[0]} twice; keep one.")
            return super().construct_mapping(node, deep)

    with reading(file, "YAML"), file.open("rb") as stream:
        content = yaml.load(stream, Loader)
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold lines of the form 'name: value'; it holds {content!r:.80}.")
    # Aliases let a small file stand for a huge one.
    level: list[Any] = [content]
    for _ in range(MAX_YAML_DEPTH):
        groups = [x.values() if isinstance(x, dict) else x for x in level if not isinstance(x, str)]
        if sum(map(len, groups)) > MAX_YAML_VALUES:
            raise InputError(f"{file} holds more than the limit of {MAX_YAML_VALUES:,} values.")
        if not (level := [x for group in groups for x in group]):
            return content
    raise InputError(f"{file} is nested more than {MAX_YAML_DEPTH} deep, which is the limit.")
