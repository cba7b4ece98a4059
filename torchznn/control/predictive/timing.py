"""Whether a plant's y[k] is measured after u[k] has acted, or before.

A fit sees u[k] when it predicts y[k], because some logs store an input beside the output that it has caused. Others
store it beside the output measured just before it acts, and the fit then gives u[k] a weight that is only noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.learning.models.stepper import Stepper

# An effect of u[k] is real if, over the input's range, it is this many times the model's error,
_SIGNIFICANT = 2.0
# and this share of what follows a sample later. The step response of a third-order lag begins with a seventh.
_LEAST_SHARE = 0.05
# Where the error of a fitted model is not known, the share must be this large.
_PLAIN_SHARE = 0.2


class Timing(NamedTuple):
    at_once: bool
    evidence: str


@torch.no_grad()
def timing_of(model: Stepper, given: bool | None, y: Tensor, u: Tensor) -> Timing:
    """Judged in the middle of the training range or, without one, at rest at y (..., ny) and u (..., nu)."""
    if given is not None and _by_structure(model) is None:
        return Timing(given, "It was given.")
    if timing := timing_in_range(model):
        return timing
    first, second = _pulse_response(model, y, u)
    if model.report is None:
        at_once = bool(first.any())
        return Timing(at_once, f"In the model, u[k] {'moves' if at_once else 'does not move'} y[k].")
    share = float((first / second).nan_to_num(0.0).max())
    evidence = f"The model's error is not known, and u[k] moves y[k] by {share:.2g} of what it adds a row later."
    return Timing(share > _PLAIN_SHARE, evidence)


def training_error(model: Stepper) -> Tensor | None:
    """The free run's RMSE (ny,) on the training data. The checkpoint of an unfinished fit has none."""
    return None if model.report is None else model.report.rmse.get("training")


def _by_structure(model: Stepper) -> Timing | None:
    if not model.feedthrough:
        return Timing(False, "The model does not see u[k].")
    if model.input_lags == 1 and not model.hidden_state:
        return Timing(True, "The model sees u[k] and no earlier input.")
    return None


@torch.no_grad()
def timing_in_range(model: Stepper) -> Timing | None:
    """What the model tells by itself, or None if no fit has measured its error."""
    if timing := _by_structure(model):
        return timing
    errors = training_error(model)
    if errors is None or model.input_range is None or not model.input_range.isfinite().all():
        return None
    middle = model.input_range.mean(0)
    first, second = _pulse_response(model, model.typical_output(middle), middle)
    significance = (first * model.input_range.diff(dim=0) / errors.to(first)[:, None]).nan_to_num(0.0)
    share = (first / second).nan_to_num(0.0)
    strength = torch.minimum(significance / _SIGNIFICANT, share / _LEAST_SHARE)
    i, j = divmod(int(strength.argmax()), model.inputs)
    return Timing(
        bool(strength[i, j] > 1),
        f"Over its range, input {j} moves output {i} within the same row by {significance[i, j]:.2g} times the model's "
        f"error, and by {share[i, j]:.2g} of what it adds a row later. From {_SIGNIFICANT:g} and {_LEAST_SHARE:g} on, "
        "that counts as real.",
    )


def _pulse_response(model: Stepper, y: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The sizes (..., ny, nu) of ∂y[k]/∂u[k] and ∂y[k+1]/∂u[k]."""
    state, A, B = model.step_jacobians(model.rest_state(y, u), u)
    C = model.output_jacobian(state)[1]
    return (C @ B).abs(), (C @ A @ B).abs()


class HeldInput(Stepper):
    """A hidden-state model with feedthrough, for a plant that is measured before its input changes.

    The state is the model's own of a sample ago, then the outputs that follow from it while the input is held.
    """

    hidden_state = True

    def __init__(self, model: Stepper) -> None:
        super().__init__(model.outputs, model.inputs, model.dt)
        self.model, self.angles, self.report = model, model.angles, model.report
        self.limits, self.input_range, self.output_range = model.limits, model.input_range, model.output_range

    @property
    def history(self) -> int:
        return self.model.history + 1

    @property
    def state_size(self) -> int:
        return self.model.state_size + self.outputs

    @property
    def output_indices(self) -> list[int]:
        return list(range(self.model.state_size, self.state_size))

    def _with_outputs(self, own: Tensor, u: Tensor) -> Tensor:
        return torch.cat([own, self.model.readout(self.model.step(own, u))], -1)

    def step(self, x: Tensor, u: Tensor) -> Tensor:
        return self._with_outputs(self.model.step(x[..., : -self.outputs], u), u)

    @torch.no_grad()
    def step_jacobians(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, A, B = self.model.step_jacobians(x[..., : -self.outputs], u)
        following, next_A, next_B = self.model.step_jacobians(own, u)
        y, C = self.model.output_jacobian(following)
        by_state = torch.nn.functional.pad(torch.cat([A, C @ next_A @ A], -2), (0, self.outputs))
        return torch.cat([own, y], -1), by_state, torch.cat([B, C @ (next_A @ B + next_B)], -2)

    def estimate(self, y_past: Tensor, u_past: Tensor) -> Tensor:
        return self._with_outputs(self.model.estimate(y_past[:-1], u_past[:-1]), u_past[-2])

    def rest_state(self, y: Tensor, u: Tensor) -> Tensor:
        return self._with_outputs(self.model.rest_state(y, u), u)


def as_timed(model: Stepper, at_once: bool) -> Stepper:
    """The model that the optimiser evaluates. For one on windows, `Dynamics` holds the input by itself."""
    return HeldInput(model) if model.hidden_state and model.feedthrough and not at_once else model
