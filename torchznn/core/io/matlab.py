"""The variables of a .mat file, as SciPy lays them out whatever the version. MATLAB's objects are passed over."""

import io
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torchznn.core.errors import import_extra

HEADER_BYTES = 128
TAG_BYTES = 8
COMPRESSED = 15
# What SciPy calls an object, such as a table or a datetime, and the block that holds the objects' contents.
OBJECT_NAMES = ("None", "", "__function_workspace__")
NUMERIC_CLASSES = {"double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


def read_variables(file: Path, allow: Callable[[int], None]) -> dict[str, Any]:
    """Arrays and sparse matrices by name. Before anything is unpacked, `allow` is told how many bytes that gives."""
    from scipy.io import matlab

    major, _ = matlab.matfile_version(file)
    if major == 2:
        return _from_hdf5(file, allow)
    if major == 0:
        return matlab.loadmat(file)
    with file.open("rb") as stream:
        parts = [part for name, part in matlab.varmats_from_mat(stream) if name not in OBJECT_NAMES]
    allow(sum(map(_unpacked_size, parts)))
    variables: dict[str, Any] = {}
    for part in parts:
        variables |= matlab.loadmat(part)
    return variables


def _unpacked_size(part: io.BytesIO) -> int:
    """The bytes of a file's only variable, which `whosmat` does not give for a struct or a cell array."""
    data = part.getbuffer()
    order = "<" if data[HEADER_BYTES - 2 : HEADER_BYTES] == b"IM" else ">"
    kind, size = np.frombuffer(data, f"{order}u4", 2, HEADER_BYTES)
    if kind == COMPRESSED:
        tag = zlib.decompressobj().decompress(data[HEADER_BYTES + TAG_BYTES :], TAG_BYTES)
        _, size = np.frombuffer(tag, f"{order}u4")
    return int(size)


def _from_hdf5(file: Path, allow: Callable[[int], None]) -> dict[str, Any]:
    """A -v7.3 file. A struct's field is named as in "log.y"."""
    h5py = import_extra("h5py", "matlab", f"{file.name} was saved with -v7.3. Reading it")
    found = {}
    sizes = []

    def visit(name: str, node: Any) -> None:
        # Under #refs# and #subsystem# lie the contents of cell arrays and objects.
        if name.startswith("#") or "MATLAB_empty" in node.attrs:
            return
        sizes.append(getattr(node, "nbytes", 0))
        if _matlab_class(node) in NUMERIC_CLASSES | {"char"}:
            found[name.replace("/", ".")] = node

    with h5py.File(file, "r") as content:
        content.visititems(visit)
        allow(sum(sizes))
        return {name: _variable(node) for name, node in found.items()}


def _matlab_class(node: Any) -> str:
    name = node.attrs.get("MATLAB_class", "")
    return name.decode() if isinstance(name, bytes) else name


def _numbers(dataset: Any) -> np.ndarray:
    values = dataset[()]
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _variable(node: Any) -> Any:
    from scipy import sparse

    if "MATLAB_sparse" in node.attrs:
        starts = node["jc"][()]
        shape = int(node.attrs["MATLAB_sparse"]), len(starts) - 1
        return sparse.csc_array((_numbers(node["data"]), node["ir"][()], starts) if "data" in node else shape, shape)
    # MATLAB's first index runs fastest, and HDF5's last.
    values = _numbers(node).T
    if _matlab_class(node) == "char":
        return np.array(["".join(map(chr, row.ravel())) for row in values])
    return values
