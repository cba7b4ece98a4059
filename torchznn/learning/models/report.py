"""The report of a fit."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchznn.core.results.base import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False, eq=False)
class Report(Result, kind="learning.report"):
    """What `tz.fit` found; a fitted model has it as `model.report`, and `str` makes a table of it.

    Args:
        output_names: the names of the outputs.
        input_names: the names of the inputs.
        rmse: the free-run error of each output, on "training" and on "validation" data.
        linear_rmse: the same for the baseline.
        notes: what the fit chose or noticed.
        baseline: a linear model with the same lags, also trained on its simulation error.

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

    def to_pandas(self) -> "pd.DataFrame":
        """The errors, with a row for each output."""
        import pandas as pd

        return pd.DataFrame(dict(self._columns()), self.output_names)

    def _columns(self) -> list[tuple[str, list[float]]]:
        pairs = (("", self.rmse), (", linear", self.linear_rmse))
        return [(data + suffix, errors[data].tolist()) for data in self.rmse for suffix, errors in pairs]

    def __str__(self) -> str:
        columns = [["free-run RMSE", *self.output_names]]
        columns += [[name, *(f"{value:.4g}" for value in values)] for name, values in self._columns()]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join(["   ".join(row).rstrip() for row in zip(*padded, strict=True)] + self.notes)
