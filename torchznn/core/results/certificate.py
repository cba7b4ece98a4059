"""The answer to a question about every trajectory of a system."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torchznn.core.results.base import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False, eq=False)
class Certificate(Result, kind="core.certificate"):
    """A verdict with its grounds. It is true in an `if` only when certified.

    Attributes:
        verdict: "certified" (proved), "refuted" (disproved by the witness) or "unknown".
        reason: the condition that decided it, or what would decide it.
        witness: what lets the user check the verdict.

    >>> bool(tz.Certificate("unknown", "No test applies."))
    False
    """

    verdict: Literal["certified", "refuted", "unknown"]
    reason: str
    witness: Any = None

    def __bool__(self) -> bool:
        return self.verdict == "certified"

    def to_pandas(self) -> "pd.DataFrame":
        """One row, with every field that is a number or text."""
        import pandas as pd

        return pd.DataFrame([{k: v for k, v in self._stored().items() if isinstance(v, str | int | float)}])
