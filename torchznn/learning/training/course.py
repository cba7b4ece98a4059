"""What every fit is to `tz.fit` and to Lightning: a course of epochs, with a model to show at any time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchznn.learning.data.windows import Windows
from torchznn.learning.models.model import Model
from torchznn.learning.models.report import Report
from torchznn.learning.training import scoring
from torchznn.learning.training.objectives import Reduce, alone
from torchznn.learning.training.options import Options

#: `optimizer.step`, or Lightning's wrapper around it.
Step = Callable[..., Any]


@dataclass
class Findings:
    """What was learned before the fit began, for its report."""

    notes: list[str] = dataclasses.field(default_factory=list)
    candidates: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    #: The best linear model of a search.
    baseline: Model | None = None
    #: Whether the user left the network to the data, so that the linear baseline may take its place.
    replaceable: bool = False


class Training:
    """A fit of a float64 copy of a model. `epoch` advances it until `finished`, and `result` is the model so far."""

    model: Any
    #: Where the fit stands: a dataclass of plain data, so that a checkpoint can hold it.
    state: Any

    def __init__(self, records: Windows, validation: Windows | None, options: Options, dtype: torch.dtype) -> None:
        self.records, self.validation, self.options, self.dtype = records, validation, options, dtype
        self.findings = Findings()
        self.rank, self.processes = 0, 1
        self.reduce: Reduce = alone

    def place(self, device: torch.device) -> None:
        """Put the data and the state on the device, after the model has moved there."""
        self.records = self.records.to(torch.float64, device)
        self.validation = self.validation and self.validation.to(torch.float64, device)
        #: What each output's error is measured against.
        self.spread = self.records.output_spread()
        if self.options.warm_start and self.model.output_range.isfinite().all():
            # A few new rows may hardly vary. Four deviations are about a range.
            self.spread = self.spread.maximum(self.model.output_range.diff(dim=0)[0] / 4)
        self.restore(moved(vars(self.state), device))

    def restore(self, stored: dict[str, Any]) -> None:
        """Go on from the state that a checkpoint holds."""
        self.state = type(self.state)(**stored)

    @property
    def finished(self) -> bool:
        raise NotImplementedError

    @property
    def progress(self) -> float:
        """The share of the longest possible fit that is behind."""
        raise NotImplementedError

    def build_optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def epoch(self, optimizer: torch.optim.Optimizer, step: Step | None = None) -> dict[str, float]:
        """Take one step, or one pass over the windows, and return what to log."""
        raise NotImplementedError

    def best_model(self) -> Model:
        """The model so far, in float64."""
        raise NotImplementedError

    @torch.no_grad()
    def result(self) -> Model:
        """The model so far, in the precision that it came in."""
        model = self.best_model().to(self.dtype)
        model.report = model.report or Report(self.records.output_names, self.records.input_names, {}, {}, [])
        return model

    @torch.no_grad()
    def validation_error(self) -> float:
        """The free-run error of the model so far on the validation data, as a share of the outputs' deviation."""
        assert self.validation is not None
        return scoring.score(self.best_model(), self.validation, self.spread)


def moved(value: Any, device: torch.device) -> Any:
    """Plain data with its tensors on the device."""
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
