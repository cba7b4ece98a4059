"""The report of a fit."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchznn.core.results.base import Result

if TYPE_CHECKING:
    import pandas as pd

# A parameter with more entries than this is a network's, whose single weights mean nothing to a reader.
_MOST_ENTRIES_SHOWN = 8


@dataclass(repr=False, eq=False)
class Report(Result, kind="learning.report"):
    """What `tz.fit` found; a fitted model has it as `model.report`, and `str` makes tables of it.

    Args:
        output_names: the names of the outputs.
        input_names: the names of the inputs.
        rmse: the free-run error of each output, on "training" and on "validation" data.
        linear_rmse: the same for the baseline.
        notes: what the fit chose or noticed.
        baseline: a linear model: the best that a search found, or else one with the model's lags.
        candidates: what a search tried, each with its "name", the "rmse" of each output on the held-out rows, and
            its "outcome": "chosen", "training failed" or "".
        parameters: the learned parameters of a `Plant`, by name.
        standard_errors: theirs; infinite where the data do not determine one.

    >>> data = tz.Recording(y=0.9 ** torch.arange(40.0), dt=1.0)
    >>> tz.fit(data, members=1, progress=False).report.to_pandas().columns.tolist()
    ['training', 'training, linear']
    """

    output_names: list[str]
    input_names: list[str]
    rmse: dict[str, Tensor]
    linear_rmse: dict[str, Tensor]
    notes: list[str]
    baseline: Any = dataclasses.field(default=None, metadata={"stored": False})
    candidates: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    parameters: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    standard_errors: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def to_pandas(self) -> "pd.DataFrame":
        """The errors, with a row for each output."""
        import pandas as pd

        return pd.DataFrame(dict(self._columns()), self.output_names)

    def _columns(self) -> list[tuple[str, list[float]]]:
        pairs = (("", self.rmse), (", linear", self.linear_rmse))
        return [(data + suffix, errors[data].tolist()) for data in self.rmse for suffix, errors in pairs]

    def _error_rows(self) -> list[list[Any]]:
        columns = self._columns()
        rows = [[name, *(values[i] for _, values in columns)] for i, name in enumerate(self.output_names)]
        return [["free-run RMSE", *(name for name, _ in columns)], *rows]

    def _candidate_rows(self) -> list[list[Any]]:
        rows = [[item["name"], *item["rmse"], item["outcome"]] for item in self.candidates]
        return [["held-out RMSE", *self.output_names, ""], *rows]

    def _parameter_rows(self) -> list[list[Any]]:
        rows = []
        for name, values in self.parameters.items():
            if values.numel() <= _MOST_ENTRIES_SHOWN:
                pairs = zip(values.flatten().tolist(), self.standard_errors[name].flatten().tolist(), strict=True)
                rows += [[name + f"[{i}]" * (values.numel() > 1), *pair] for i, pair in enumerate(pairs)]
        return [["parameter", "value", "standard error"], *rows]

    def __str__(self) -> str:
        tables = [rows for rows in (self._candidate_rows(), self._parameter_rows()) if len(rows) > 1]
        text = "\n\n".join(_aligned(rows) for rows in [*tables, self._error_rows()])
        return "\n".join([text, *self.notes])


def _aligned(rows: list[list[Any]]) -> str:
    cells = [[f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
