"""What a user does with any model: predict, check, export and save."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchznn.core.io.files import PathLike, atomic
from torchznn.learning.models.file_format import FORMAT_VERSION, KEY
from torchznn.learning.models.operating_point import Linearization, StepResponse, linearized, step_response
from torchznn.learning.models.prediction import Prediction, predict
from torchznn.learning.models.residuals import Residuals, residuals
from torchznn.learning.models.stepper import Stepper
from torchznn.learning.models.symbolic import to_casadi


class Model(Stepper):
    """The base of the learned models and of `Plant`."""

    kinds: ClassVar[dict[str, type["Model"]]] = {}
    #: Part of the file format.
    kind: ClassVar[str]
    #: The arguments that rebuild this model, as plain data.
    settings: dict[str, Any]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            Model.kinds[kind] = cls

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def predict(self, data: Any, start: int | None = None, ahead: int | None = None) -> Prediction:
        """Run free over a `Recording`, and measure the error. Rows whose outputs are empty are forecast.

        Args:
            data: a `Recording`, or a list of them. The run starts afresh after each gap.
            start: the measured rows that start the model and are not scored; `history` by default.
            ahead: predict each row from the measurements up to this many rows before it, in place of a free run.
        """
        return predict(self, data, start, ahead)

    def residuals(self, data: Any, lags: int = 25, ahead: int | None = 1) -> Residuals:
        """The correlations of the prediction errors with themselves and with the inputs, with their 99% bands.

        Args:
            data: a `Recording`, or a list of them; best one that the model was not fitted to.
            lags: the largest shift, in samples.
            ahead: as for `predict`; None takes the errors of the free run.
        """
        return residuals(self, data, lags, ahead)

    def step_response(self, u0: Any, y0: Any = None, size: Any = None, steps: int | None = None) -> StepResponse:
        """What a step of each input does to the outputs, from rest.

        Args:
            u0: the inputs at the operating point, (nu,).
            y0: its outputs, (ny,). By default they are those at which the model settles under u0.
            size: the height of the step, one for all inputs or for each; a tenth of the training range by default.
            steps: the samples to follow it for; by default until it has settled.
        """
        return step_response(self, u0, y0, size, steps)

    def linearized(self, u0: Any = None, y0: Any = None) -> Linearization:
        """(A, B, C, D, dt) for small deviations from an operating point, as `control.ss` and SciPy take them.

        Args:
            u0: the inputs at the operating point, (nu,).
            y0: its outputs, (ny,). By default they are those at which the model settles under u0.
        """
        return linearized(self, u0, y0)

    def traceable(self) -> Stepper:
        """This model in a form whose step has no branch on its values."""
        return self

    def to_casadi(self) -> Any:
        """A `casadi.Function` from the state x and the input u that acts next to the next state and its outputs y."""
        return to_casadi(_StateStep(self.traceable()), self.state_size, self.inputs)

    def export(self) -> torch.export.ExportedProgram:
        """One step by `torch.export`, for any batch size B.

        A model on windows maps (B, L, ny) and (B, M, nu) to (B, ny). One with hidden states maps a state (B, n) and
        the input (B, nu) to the next state and its outputs.
        """
        model = copy.deepcopy(self).traceable()
        dtype, device = self.placement()
        if self.hidden_state:
            module: nn.Module = _StateStep(model)
            shapes: list[tuple[int, ...]] = [(self.state_size,), (self.inputs,)]
        else:
            module, shapes = model, [(self.output_lags, self.outputs), (self.input_lags, self.inputs)]
        example = tuple(torch.zeros(2, *shape, dtype=dtype, device=device) for shape in shapes)
        batch = {0: torch.export.Dim("batch")}
        return torch.export.export(module, example, dynamic_shapes=(batch, batch))

    def save(self, path: PathLike) -> None:
        """Write the model at exactly `path`, for `tz.load`."""
        with atomic(path) as scratch, scratch.open("wb") as stream:
            torch.save({KEY: self.pack()}, stream)

    def pack(self) -> dict[str, Any]:
        """The model as the plain data that a file holds; `storage.unpack` rebuilds it."""
        report = None
        if self.report:
            baseline = self.report.baseline
            report = {**vars(self.report), "baseline": baseline and baseline.pack()}
        state = {name: value.detach().to("cpu", copy=True) for name, value in self.state_dict().items()}
        return {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "settings": self.settings,
            "state": state,
            "report": report,
        }


class _StateStep(nn.Module):
    def __init__(self, model: Stepper) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        following = self.model.step(x, u)
        return following, self.model.output(following)
