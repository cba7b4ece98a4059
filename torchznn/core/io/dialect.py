"""What a user may say about a file, in place of what the reader would work out."""

import dataclasses
import numbers
from typing import Any

from torchznn.core.errors import InputError

INFER = "infer"
SPACES = " "
_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": SPACES, r"\s+": SPACES, "comma": ",", "semicolon": ";"}
_DECIMAL_NAMES = {".": ".", ",": ",", "point": ".", "comma": ","}


@dataclasses.dataclass
class Dialect:
    """The arguments of `Recording.read` of the same names. A `header` of None is a table without one."""

    sep: str | None = None
    decimal: str | None = None
    header: int | str | None = INFER
    encoding: str | None = None
    sheet: int | str | None = None

    def __post_init__(self) -> None:
        if self.sep is not None:
            self.sep = _separator(self.sep)
        if self.decimal is not None:
            if not isinstance(self.decimal, str) or self.decimal not in _DECIMAL_NAMES:
                raise InputError(f"decimal must be '.' or ',', or point or comma; got {self.decimal!r:.80}.")
            self.decimal = _DECIMAL_NAMES[self.decimal]
        if isinstance(self.header, bool):
            self.header = 0 if self.header else None
        if not (self.header is None or _is_index(self.header) or str(self.header) == INFER):
            raise InputError(
                f"header must be the row of names, counted from 0, or None if there is none; got {self.header!r:.80}."
            )
        if not (self.sheet is None or isinstance(self.sheet, str) or _is_index(self.sheet)):
            raise InputError(f"sheet must be a sheet's name, or its number from 0; got {self.sheet!r:.80}.")

    def allow(self, names: tuple[str, ...], source: object) -> None:
        """Refuse a setting other than `names`, which would have no effect on `source`."""
        for field in dataclasses.fields(self):
            if field.name not in names and getattr(self, field.name) != field.default:
                raise InputError(f"{field.name}= does not apply to {source}; leave it out.")


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _separator(given: Any) -> str:
    separator = _SEPARATOR_NAMES.get(given, given) if isinstance(given, str) else ""
    if len(separator) != 1 or not separator.isascii() or separator.isalnum() or separator in '"\n\r.+-':
        raise InputError(
            f"sep must be one character that no number holds, or tab, space, comma or semicolon; got {given!r:.80}."
        )
    return separator
