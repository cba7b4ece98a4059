"""torchdiffeq's methods without error control of their own, and its SciPy wrapper."""

import math
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor
from torchdiffeq._impl.odeint import SOLVERS

from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode.adapter import Stages
from torchznn.core.ode.flow import Flow, Segment, Settings, segments
from torchznn.core.tensors import Rows

# A step that the user chose is refused when halving it moves the state by this share of its size.
_UNSTABLE = 0.5
# Steps between two looks at the state; it bounds both the memory and the work after an overflow.
_BLOCK = 256


def integrate_fixed(flow: Flow, y0: Tensor, t: Tensor, settings: Settings) -> tuple[Tensor, dict[str, Any]]:
    """Integrate with `step_size` and check against half of it; without one, halve until the tolerances hold."""
    run = _Run(flow, y0, t, settings)
    if settings.method == "scipy_solver" or len(t) == 1:
        return run.states(math.inf), {"method": settings.method, "evaluations": run.evaluations}
    span, order = float(t[-1] - t[0]), SOLVERS[settings.method].order
    step = settings.step_size or min(span / max(len(t) - 1, 100), settings.max_step)
    states = run.states(step)
    while True:
        finer = run.states(step, 2)
        gaps = (states - finer).detach().abs().reshape(len(t), -1).amax(1).nan_to_num(math.inf, math.inf)
        sizes = torch.minimum(states.detach().abs(), finer.detach().abs()).reshape(len(t), -1).amax(1)
        size = sizes.nan_to_num(0, 0).cummax(0).values
        if settings.step_size:
            bad = gaps > _UNSTABLE * torch.maximum(size, size[min(len(t) - 1, 1)]) + settings.atol
            if bad.any():
                row = int(bad.nonzero()[0])
                raise SolverError(
                    f"{settings.method} with step_size {step:g} is unstable or wrong by t = {t[row]:.6g}: half that "
                    "step gives another answer. Use a smaller step_size, or an adaptive method.",
                    float(t[row]),
                    states[:row],
                )
            break
        excess = gaps / (2**order - 1) / (settings.atol + settings.rtol * size)
        states, step, run.split = finer, step, run.split * 2
        if excess.max() <= 1:
            step /= run.split
            break
        converging = gaps.max() < 0.01 * size[-1]
        if span / step * run.split * (float(excess.max()) ** (1 / order) if converging else 2) > settings.max_steps:
            row = int((excess > 1).nonzero()[0])
            raise SolverError(
                f"{settings.method} cannot meet rtol {settings.rtol:g} at t = {t[row]:.6g} within "
                f"{settings.max_steps:,} steps. Give a step_size, loosen rtol, or use an adaptive method.",
                float(t[row]),
                states[:row],
            )
    stats = {"method": settings.method, "evaluations": run.evaluations, "step_size": step}
    return states, {**stats, "step_halving_change": float(gaps.max())}


class _Run:
    def __init__(self, flow: Flow, y0: Tensor, t: Tensor, settings: Settings) -> None:
        self.flow, self.y0, self.times, self.settings = flow, y0, t.cpu().numpy(), settings
        self.evaluations = 0
        self.split = 1

    def states(self, step: float, split: int = 1) -> Tensor:
        """The states at the output times, which steps land on; NaN from where the state overflows."""
        times, rows, y = self.times, Rows(len(self.times)), self.y0
        rows.add(y[None])
        if self.settings.step_size and (times[-1] - times[0]) / step > self.settings.max_steps:
            raise SolverError(
                f"step_size {step:g} needs more than the budget of {self.settings.max_steps:,} steps from "
                f"t = {times[0]:.6g}. Raise max_steps or step_size.",
                times[0],
                rows.result(),
            )
        for segment in segments(times[0], times[-1], self.settings.breakpoints) if len(times) > 1 else ():
            outputs = times[(times > segment.start) & (times <= segment.stop)]
            marks = np.unique([segment.start, *outputs, segment.stop]) - segment.start
            # The slack keeps float32 output times from doubling the steps of an interval.
            counts = np.ceil(np.diff(marks) / step * (1 - 1e-4)).clip(1).astype(int) * split * self.split
            ends = np.cumsum([0, *counts])
            grid, wanted = np.interp(np.arange(ends[-1] + 1), ends, marks), ends[1 : len(outputs) + 1]
            # Multistep methods would lose their history between blocks.
            block = len(grid) if self.settings.method.endswith(("adams", "solver")) else _BLOCK
            for first in range(0, len(grid) - 1, block):
                try:
                    states = self._odeint(y, grid[first : first + block + 1], segment)
                except SolverError as error:
                    error.partial = rows.result()
                    raise
                rows.add(states[(wanted[(wanted > first) & (wanted <= first + block)] - first).tolist()])
                if not (y := states[-1]).isfinite().all():
                    rows.add(y.new_full((len(times) - rows.filled, *y.shape), math.nan))
                    return rows.result()
        return rows.result()

    def _odeint(self, y: Tensor, grid: np.ndarray, segment: Segment) -> Tensor:
        stages, settings = Stages(self.flow, segment, y.device), self.settings
        scipy = settings.method == "scipy_solver"
        offset = float(grid[0])

        def field(t: Tensor, y: Tensor) -> Tensor:
            if scipy and stages.evaluations > settings.max_steps:
                now = segment.start + float(t)
                raise SolverError(f"scipy_solver spent its budget of evaluations at t = {now:.6g}.", now)
            return stages(t.double() + offset, y)

        clock = torch.from_numpy(grid - offset).to(y.device)
        if scipy and (y.is_complex() or field(clock[0], y).requires_grad):
            raise InputError("scipy_solver goes through NumPy and loses gradients and imaginary parts; use 'radau'.")
        options = {"max_step": settings.max_step} if scipy else None
        states = torchdiffeq.odeint(
            field, y, clock, method=settings.method, rtol=settings.rtol, atol=settings.atol, options=options
        )
        self.evaluations += stages.evaluations
        if scipy and (len(states) < len(grid) or not states.isfinite().all()):
            now = segment.start + grid[max(int(states.reshape(len(states), -1).isfinite().all(1).sum()) - 1, 0)]
            raise SolverError(f"scipy_solver failed after t = {now:.6g}; the system may have a pole there.", now)
        return states
