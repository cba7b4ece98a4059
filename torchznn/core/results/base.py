"""The base of every result: a dataclass that prints, saves and loads itself."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, atomic

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
HEADER = "__torchznn__"


class Result:
    """Subclass it as `@dataclass(repr=False, eq=False) class Run(Result, kind="hopfield.run")`.

    Fields may hold tensors, numbers, text, None, other results, and lists, tuples or dicts of those. A field
    with `metadata={"stored": False}` is left out of files and needs a default. The kind begins with the
    package that defines the class, and is part of the file format.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["Result"]]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        Result.kinds[kind] = cls

    def _stored(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.metadata.get("stored", True)}

    def save(self, path: PathLike) -> None:
        """Write an .npz file at exactly `path`. `tz.load` restores the object, and NumPy reads its arrays."""
        arrays: dict[str, Any] = {}
        header = {"version": FORMAT_VERSION, "content": _encode(self, "", arrays)}
        arrays[HEADER] = np.array(json.dumps(header))
        with atomic(path) as scratch, scratch.open("wb") as stream:
            np.savez(stream, **arrays)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_describe(value)}" for name, value in self._stored().items())
        return f"{type(self).__name__}({fields})"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor) and value.numel() > 4:
        return f"<{' x '.join(map(str, value.shape))}>"
    if isinstance(value, Tensor):
        return _describe(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_describe(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"<{len(value)} items>" if len(value) > 4 else "[" + ", ".join(map(_describe, value)) + "]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def to_numpy(value: Tensor) -> np.ndarray:
    return value.numpy(force=True)


def _encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    def inside(items: Any) -> list[list[Any]]:
        return [[key, _encode(item, f"{path}/{key}".lstrip("/"), arrays)] for key, item in items]

    if isinstance(value, Tensor):
        arrays[path] = to_numpy(value)
        return {"array": path}
    if isinstance(value, Result):
        return {"result": value.kind, "items": inside(value._stored().items())}
    if isinstance(value, dict):
        return {"dict": inside(value.items())}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [item for _, item in inside(enumerate(value))]}
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match value:
        case {"array": path}:
            return torch.from_numpy(arrays[path])
        case {"result": kind, "items": items}:
            return Result.kinds[kind](**_decode({"dict": items}, arrays))
        case {"dict": items}:
            return {key: _decode(item, arrays) for key, item in items}
        case {"list": items}:
            return [_decode(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
    return value


def restore(arrays: Mapping[str, np.ndarray], source: PathLike) -> Result:
    """The result that `save` wrote. The package that defines its class must have been imported."""
    header = json.loads(str(arrays[HEADER]))
    if header["version"] > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {header['version']}, and this torchznn reads up to {FORMAT_VERSION}. "
            "Upgrade torchznn."
        )
    return _decode(header["content"], arrays)


def table(index: Tensor, index_name: str, columns: Mapping[str, Tensor | None]) -> "pd.DataFrame":
    """A DataFrame with a row for each entry of `index` and a column for each entry of tensors (T, ...)."""
    import pandas as pd

    frames = []
    for name, values in columns.items():
        if values is not None:
            labels = [f"{name}{list(entry)}" if entry else name for entry in np.ndindex(*values.shape[1:])]
            frames.append(pd.DataFrame(to_numpy(values).reshape(len(values), len(labels)), columns=labels))
    return pd.concat(frames, axis=1).set_axis(pd.Index(to_numpy(index), name=index_name))
