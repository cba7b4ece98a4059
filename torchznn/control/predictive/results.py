"""What a control step and a closed loop return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchznn.core.results.base import Result, table
from torchznn.core.results.plotting import MAX_LINES, draw_entries, panels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Plan(Result, kind="control.plan"):
    """The inputs that a controller plans, inside their bounds whether or not it has converged.

    Attributes:
        u: the inputs, (n, *batch, nu); u[0] is the first that has not been applied yet.
        y: the outputs that the model predicts after each, (n, *batch, ny).
        cost: J, (*batch,).
        converged: whether J is at a local minimum; for a batch, a tensor.
        iterations: the trial steps that were made; for a batch, a tensor.
        status: "converged", "iteration limit", "stalled" (no step could be found that lowers J) or "overflow" (the
            prediction is not finite, and `u` is the guess). For a batch it is the worst.

    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> plan = tz.PredictiveController(plant, horizon=5).step([0.0], [1.0])
    >>> plan.status, list(plan.to_pandas().columns)
    ('converged', ['u[0]', 'y[0]'])
    """

    u: Tensor
    y: Tensor
    cost: Tensor
    converged: bool | Tensor
    iterations: int | Tensor
    status: str

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each planned input, with the output that follows it."""
        return table(torch.arange(len(self.u), device="cpu"), "step", {"u": self.u, "y": self.y})

    def plot(self) -> "Figure":
        """The predicted outputs over the planned inputs."""
        steps = torch.arange(len(self.u) + 1, device="cpu")
        return _draw(steps, self.y, self.u, None, "samples ahead")


@dataclass(repr=False, eq=False)
class ControlRun(Result, kind="control.run"):
    """A plant under a controller for T steps.

    Attributes:
        t: the times, (T + 1,), in float64.
        y: the plant's outputs, (T + 1, *batch, ny), without measurement noise.
        u: the controller's inputs, (T, *batch, nu); u[k] takes the plant from y[k] to y[k+1].
        reference: the wanted outputs, like `y`.
        error: the norm of reference − y over the outputs that have a weight, (T + 1, *batch).
        cost: J of each plan, (T, *batch).
        converged: whether each plan converged, (T, *batch).
        iterations: the trial steps of each plan, (T, *batch).
        seconds: the time that each control step took, (T,).

    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> run = tz.closed_loop(plant, tz.PredictiveController(plant, horizon=5), [0.0], torch.ones(4, 1))
    >>> run.u.shape, list(run.to_pandas().columns)
    (torch.Size([3, 1]), ['y[0]', 'reference[0]', 'error', 'u[0]', 'cost', 'converged'])
    """

    t: Tensor
    y: Tensor
    u: Tensor
    reference: Tensor
    error: Tensor
    cost: Tensor
    converged: Tensor
    iterations: Tensor
    seconds: Tensor

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each time. The last has no input."""
        states = table(self.t, "t", {"y": self.y, "reference": self.reference, "error": self.error})
        return states.join(table(self.t[:-1], "t", {"u": self.u, "cost": self.cost, "converged": self.converged}))

    def plot(self) -> "Figure":
        """Each output with its reference, over the inputs."""
        return _draw(self.t, self.y, self.u, self.reference, "t")


def _draw(t: Tensor, y: Tensor, u: Tensor, reference: Tensor | None, axis: str) -> "Figure":
    """A panel for each channel, and a line for each of the first members of a batch."""
    outputs, inputs = y.unbind(-1)[:MAX_LINES], torch.cat([u, u[-1:]]).unbind(-1)[:MAX_LINES]
    rows = len(outputs) + len(inputs)
    figure, axes = panels(rows, 1, sharex=True, figsize=(7.0, 0.8 + 1.7 * rows))
    for i, (panel, values) in enumerate(zip(axes, outputs, strict=False)):
        draw_entries(panel, t[-len(y) :], values)
        if reference is not None:
            draw_entries(panel, t, reference[..., i], color="black", linestyle="--", linewidth=0.8)
        panel.set_ylabel(f"y[{i}]")
    if reference is not None:
        axes[0].legend([axes[0].lines[0], axes[0].lines[-1]], ["plant", "reference"], fontsize="small")
    for i, (panel, values) in enumerate(zip(axes[len(outputs) :], inputs, strict=True)):
        draw_entries(panel, t, values, drawstyle="steps-post")
        panel.set_ylabel(f"u[{i}]")
    axes[-1].set_xlabel(axis)
    return figure
