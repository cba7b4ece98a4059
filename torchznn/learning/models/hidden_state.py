"""What models with unmeasured states share: a state comes from a least-squares fit to past rows."""

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.learning.models.estimation import MEMORY, FirstState, Statistics
from torchznn.learning.models.model import Model
from torchznn.learning.models.stepper import Stepper


class HiddenState(Model):
    """A model that is defined by `step` and `readout`. A subclass may still measure its whole state."""

    hidden_state = True
    #: Whether the step is affine, so that a state has one estimate.
    linear = False

    def statistics_for(self, y: Tensor) -> Statistics:
        """What is known of the states, near the outputs y (m, *batch, ny)."""
        raise NotImplementedError

    def for_trials(self, statistics: Statistics, u: Tensor) -> Stepper:
        """This model in a form that gives NaN, and does not raise, from a state that makes no sense."""
        return self

    def advance(self, y: Tensor, u: Tensor) -> Tensor:
        raise InputError(
            f"This {type(self).__name__} has hidden states, so past outputs alone do not give the next. "
            "Use x = model.estimate(y_past, u_past), model.step(x, u) and model.output(x)."
        )

    def free_run(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        states = self.trajectory(x, u)
        return self.output(states[1:]), states[-1]

    def first_state(self, y: Tensor, acting: Tensor) -> Tensor:
        """The state at the first of the rows y (m, *batch, ny), given the m − 1 inputs between them."""
        statistics = self.statistics_for(y)
        return FirstState(self.for_trials(statistics, acting), statistics, y, acting).solve(self.linear)

    def estimate(self, y_past: Tensor, u_past: Tensor) -> Tensor:
        if not self.hidden_state:
            return y_past[-1]
        y, acting = y_past[-MEMORY:], self.acting(u_past[-MEMORY:])
        return self.trajectory(self.first_state(y, acting), acting)[-1]

    def rest_state(self, y: Tensor, u: Tensor) -> Tensor:
        return self.estimate(y.expand(self.history, *y.shape), u.expand(self.history, *u.shape))

    @torch.no_grad()
    def uncertainty(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For a Kalman filter near the states x: the covariances of an estimate, of a step and of a measurement."""
        return self.statistics_for(self.output(x)[None]).uncertainty()
