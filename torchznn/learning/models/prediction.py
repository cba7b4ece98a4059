"""A model's free run over measured data."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError, SolverError
from torchznn.core.results.base import Result, to_numpy
from torchznn.core.results.plotting import MAX_LINES, panels, plain
from torchznn.core.tensors import count
from torchznn.learning.data.windows import Windows
from torchznn.learning.models.stepper import Stepper
from torchznn.learning.models.training_range import RangeWarning

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Prediction(Result, kind="learning.prediction"):
    """What `model.predict` returns: the gap-free pieces of the data end to end.

    Args:
        t: the times, (T,).
        y: the free run, (T, ny); NaN in the rows that started it.
        measured: the recorded outputs, (T, ny).
        rmse: the root mean square of y − measured for each output, (ny,).
        output_names: their names.
        notes: where the run or its inputs left the training range.

    >>> data = tz.Recording(y=[1.0, 2.0, 4.0], dt=1.0)
    >>> tz.ETUNI(outputs=1, hidden=0).predict(data).rmse.square().round().tolist()
    [5.0]
    """

    t: Tensor
    y: Tensor
    measured: Tensor
    rmse: Tensor
    output_names: list[str]
    notes: list[str]

    def to_pandas(self) -> "pd.DataFrame":
        """Each output as measured and as predicted, by time."""
        import pandas as pd

        names = [f"{name}{suffix}" for suffix in ("", " predicted") for name in self.output_names]
        values = to_numpy(torch.cat([self.measured, self.y], 1))
        return pd.DataFrame(values, pd.Index(to_numpy(self.t), name="t"), names)

    def plot(self) -> "Figure":
        """For each of the first six outputs: measured, predicted, and the error."""
        names = self.output_names[: MAX_LINES // 2]
        figure, axes = panels(
            2 * len(names), sharex=True, figsize=(9, 0.6 + 3.2 * len(names)), height_ratios=[2, 1] * len(names)
        )
        ordered = bool((self.t.diff() > 0).all())
        t = to_numpy(self.t if ordered else torch.arange(len(self.t), device="cpu"))
        for i, name in enumerate(names):
            top, bottom = axes[2 * i : 2 * i + 2]
            top.plot(t, to_numpy(self.measured[:, i]), color="0.6", linewidth=1.8, label="measured")
            top.plot(t, to_numpy(self.y[:, i]), linewidth=0.9, label="free run")
            top.set_ylabel(plain(name))
            bottom.plot(t, to_numpy(self.y[:, i] - self.measured[:, i]), color="C3", linewidth=0.8)
            bottom.set_ylabel(f"error\nRMS {self.rmse[i]:.3g}")
        axes[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
        axes[-1].set_xlabel("t" if ordered else "row")
        return figure


@torch.no_grad()
def predict(model: Stepper, data: Any, start: int | None = None) -> Prediction:
    records = Windows.of(data).to(*model.placement())
    records.require_fit(model)
    start = model.history if start is None else count(start, "start", model.history)
    if not records.usable(start).any():
        raise InputError(f"The data need a gap-free piece of more than {start} rows, which only start the model.")
    if model.report:
        own, given = (item.output_names + item.input_names for item in (model.report, records))
        if own != given and sorted(own) == sorted(given):
            raise InputError(f"The data have their channels in the order {given}, and the model has {own}.")
    y, firsts = torch.full_like(records.y, torch.nan), records.lengths.cumsum(0) - records.lengths
    for length in records.lengths[records.lengths > start].unique().tolist():
        rows = firsts[records.lengths == length] + torch.arange(length, device=y.device)[:, None]
        drive = {"u": records.u[rows]} if model.inputs else {"steps": length - start}
        with warnings.catch_warnings(action="ignore", category=RangeWarning):
            y[rows[start:]] = model.simulate(records.y[rows[:start]], **drive)[start:]
    scored = ~y.isnan()
    notes = model.excursions(torch.where(scored, y, records.y), records.u)
    rmse = (y - records.y).square_().nanmean(0).sqrt()
    return Prediction(records.t, y, records.y, rmse, records.output_names, notes)


def free_run_rmse(model: Stepper, data: Any, start: int | None = None) -> Tensor:
    """The error of each output, which is infinite where the run overflows."""
    try:
        return predict(model, data, start).rmse
    except SolverError:
        dtype, device = model.placement()
        return torch.full((model.outputs,), torch.inf, dtype=dtype, device=device)
