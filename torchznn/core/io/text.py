"""From a file, which may be compressed, to text."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path
from typing import IO, Any

from torchznn.core.errors import InputError
from torchznn.core.io.files import existing_file, reading

MAX_TEXT_BYTES = 2**30
CHUNK_BYTES = 2**20
#: What stands for a byte that is no character.
UNREADABLE = "\ufffd"


def _only_member(file: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(file) as archive:
        # macOS adds a folder of its own to every archive.
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{file} must hold one file; it holds {', '.join(names) or 'none':.300}. Unpack it.")
        return archive.open(names[0])


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _only_member}


def read_text(file: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file that has, and unpacks to, at most `limit` bytes."""
    existing_file(file, limit)
    opener = _OPENERS.get(file.suffix.lower(), open)
    data = bytearray()
    with reading(file, "text" if opener is open else f"a {file.suffix} file"), opener(file, "rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            data += chunk
            if len(data) > limit:
                raise InputError(f"{file} unpacks to more than the limit of {limit / 2**20:,.0f} MiB.")
    with reading(file, f"{encoding} text"):
        return decode(data, encoding)


def decode(data: bytes | bytearray, encoding: str | None = None, errors: str = "strict") -> str:
    """Text with plain line ends. Without an `encoding` it is Unicode, and other bytes become UNREADABLE."""
    if encoding is None:
        encoding, errors = json.detect_encoding(data), "replace"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read().removeprefix("\ufeff")
