"""What every discrete-time model and `Plant` share: one step, its Jacobians, and a free run."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError, SolverError
from torchznn.core.tensors import Rows, as_tensor, broadcast_batches, count, placement, positive
from torchznn.learning.models.report import Report

# Steps between two looks at a free run; it bounds the work after an overflow.
_BLOCK = 256


class Stepper(nn.Module):
    """A discrete-time model y[k] = step(y[k−L], …, y[k−1], u[k−M], …, u[k−1]).

    With `feedthrough`, the window of inputs ends one sample later, at u[k]. Windows are tensors (..., L, ny) and
    (..., M, nu), oldest row first, with equal batch dimensions. A subclass defines `advance`, and `linearize`
    where it knows the derivatives. It may set the buffer `limits`, (2, ny), to clamp its outputs.

    Args:
        outputs: ny.
        inputs: nu, which may be 0.
        dt: the time between samples.
        output_lags: L, the rows in the window of outputs.
        input_lags: M, the rows in the window of inputs.
        feedthrough: whether y[k] depends on u[k].

    >>> from torchznn.learning.models.stepper import Stepper
    >>> class Leak(Stepper):
    ...     def advance(self, y, u):
    ...         return 0.5 * y[..., -1, :] + u[..., -1, :]
    >>> Leak(outputs=1, inputs=1, dt=1.0).simulate([[4.0]], [[0.0], [1.0], [0.0]]).flatten().tolist()
    [4.0, 2.0, 2.0]
    """

    limits: Tensor | None
    #: What `tz.fit` found, and the names of the channels that it was given.
    report: Report | None = None

    def __init__(
        self,
        outputs: int,
        inputs: int,
        dt: float,
        output_lags: int = 1,
        input_lags: int = 1,
        feedthrough: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.inputs = count(outputs, "outputs"), count(inputs, "inputs", 0)
        self.dt = positive(dt, "dt")
        self.output_lags, self.input_lags = count(output_lags, "output_lags"), count(input_lags, "input_lags")
        self.feedthrough = bool(feedthrough)
        self.register_buffer("limits", None)

    @property
    def history(self) -> int:
        """The rows of a record that come before the first one that the model can predict."""
        return max(self.output_lags, self.input_lags - self.feedthrough if self.inputs else 0)

    @property
    def least_history(self) -> int:
        """The fewest rows that `simulate` starts from."""
        return self.history

    def excursions(self, y: Tensor, u: Tensor) -> list[str]:
        """A sentence for each channel of y (T, ..., ny) and u (T, ..., nu) that leaves the model's known range."""
        return []

    def advance(self, y: Tensor, u: Tensor) -> Tensor:
        """The next output (..., ny) before any clamp, from windows that are taken unchecked."""
        raise NotImplementedError

    def linearize(self, y: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """`advance` and its Jacobian (..., ny, L·ny + M·nu): by the flattened y, then by the flattened u."""
        # One copy of the windows for each output gives the whole Jacobian in one backward pass.
        with torch.inference_mode(False), torch.enable_grad():
            copies = [x.detach().expand(self.outputs, *x.shape).clone().requires_grad_() for x in (y, u)]
            values = self.advance(*copies)
            parts = torch.autograd.grad(values.diagonal(0, 0, -1).sum(), copies, materialize_grads=True)
        return values[0].detach(), torch.cat([part.flatten(-2) for part in parts], -1).movedim(0, -2)

    def forward(self, y: Tensor, u: Tensor) -> Tensor:
        """The next output (..., ny), within `limits`."""
        value = self.advance(y, u)
        return value if self.limits is None else value.clamp(self.limits[0], self.limits[1])

    def placement(self, *values: Any) -> tuple[torch.dtype, torch.device]:
        """The dtype and the device of the model's own tensors or, if it has none, of the values."""
        own = [x for x in itertools.chain(self.parameters(), self.buffers()) if x.is_floating_point()]
        return placement(*(own or values))

    def simulate(self, y_past: Any, u: Any = None, steps: int | None = None) -> Tensor:
        """Run free: each predicted output is fed back. The result (T, *batch, ny) begins with `y_past`.

        Args:
            y_past: the first n rows of the result, (n, *batch, ny), with n at least `history`.
            u: the inputs, (T, *batch, nu); row k belongs to the time of the result's row k.
            steps: for a model without inputs, the number of steps, so that T = n + steps.
        """
        where = self.placement(y_past, u)
        past = as_rows(y_past, "y_past", self.outputs, *where)
        if len(past) < self.least_history:
            raise InputError(
                f"y_past has {len(past)} rows, and this model looks {self.least_history} samples back; "
                f"give the first {self.least_history} rows of y."
            )
        if self.inputs and (u is None or steps is not None):
            raise InputError(f"This model has inputs: give u, of shape (T, {self.inputs}), and no steps.")
        if not self.inputs and (u is not None or steps is None):
            raise InputError("This model has no inputs: give the number of steps, as steps=200, and no u.")
        if self.inputs:
            inputs = as_rows(u, "u", self.inputs, *where)
        else:
            inputs = past.new_zeros(len(past) + count(steps, "steps", 0), 0)
        if len(inputs) < len(past):
            raise InputError(f"u has {len(inputs)} rows and y_past has {len(past)}; u covers the whole run.")
        batch = broadcast_batches(y_past=past.shape[1:-1], u=inputs.shape[1:-1])
        return self._run(spread(past, batch), spread(inputs, batch).movedim(0, -2))

    def _run(self, past: Tensor, u: Tensor) -> Tensor:
        length = u.shape[-2]
        rows = Rows(length)
        rows.add(past)
        recent = list(past[-self.output_lags :])
        while rows.filled < length:
            block = []
            for k in range(rows.filled, min(rows.filled + _BLOCK, length)):
                stop = k + self.feedthrough
                inputs = u[..., stop - self.input_lags : stop, :] if self.inputs else self._no_inputs(past)
                block.append(self(torch.stack(recent, -2), inputs))
                recent = [*recent[1:], block[-1]]
            values = torch.stack(block)
            rows.add(values)
            if not (good := values.isfinite().flatten(1).all(1)).all():
                row = rows.filled - len(values) + int((~good).nonzero()[0])
                raise SolverError(
                    f"The simulation overflows at row {row}: the model is unstable from this start with these inputs.",
                    row * self.dt,
                    rows.result()[:row],
                )
        return rows.result()

    def _no_inputs(self, past: Tensor) -> Tensor:
        return past.new_zeros(*past.shape[1:-1], self.input_lags, 0)


def as_rows(value: Any, name: str, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Samples (T, *batch, width). A plain list is one sample or, where the width is 1, a series."""
    rows = as_tensor(value, name, dtype, device, real=True)
    shape = tuple(rows.shape)
    if rows.ndim < 2:
        rows = rows.reshape(-1, 1) if width == 1 else rows.reshape(1, -1)
    if rows.shape[-1] != width or not len(rows):
        raise InputError(f"{name} must have shape (rows, {width}), a column for each channel; got {shape}.")
    return rows


def spread(rows: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Broadcast samples (T, ..., n) to (T, *batch, n)."""
    return rows.movedim(0, -2).expand(*batch, -1, -1).movedim(-2, 0)
