"""A `Flow` in the form in which torchdiffeq's solvers call their function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchznn.core.ode.flow import Flow, Segment


class Stages:
    """Evaluates a flow within one segment, on a clock that starts at the segment's start.

    A solver calls its stages in order, so they are served from frames made in one batch, at times that keep
    float64 precision whatever the precision of the state.
    """

    def __init__(self, flow: Flow, segment: Segment, device: torch.device) -> None:
        self.flow, self.segment, self.device = flow, segment, device
        self.evaluations = 0
        self.frames: Sequence[Any] = ()
        self._next = 0
        self._recent: list[tuple[Tensor, Tensor]] = []

    def clock(self, time: float) -> Tensor:
        return torch.full((), time, dtype=torch.float64, device=self.device)

    def use(self, solver: Any) -> None:
        """Take the stage times from a solver class."""
        nodes, order = solver.tableau.alpha.unique(return_inverse=True)
        self._nodes, self._order = nodes.to(self.device), order.tolist()
        self.frames = ()

    def frames_at(self, clock: Tensor) -> Sequence[Any]:
        return self.flow.frames((clock + self.segment.start).clamp(self.segment.first, self.segment.last))

    def prepare(self, start: float, dt: float) -> None:
        frames = self.frames_at(self._nodes * dt + start)
        self.frames, self._next = [frames[index] for index in self._order], 0

    def rate(self, frame: Any, y: Tensor) -> Tensor:
        self.evaluations += 1
        return self.flow.rate(frame, y)

    def __call__(self, t: Tensor, y: Tensor, perturb: Any = None) -> Tensor:
        if self._next < len(self.frames):
            frame = self.frames[self._next]
            self._next += 1
        else:
            frame = self.frames_at(t.detach().double().nan_to_num()[None])[0]
        rate = self.rate(frame, y)
        self._recent = [*self._recent[-1:], (y, rate)]
        return rate

    def callback_step(self, t: Tensor, y: Tensor, dt: Tensor) -> None:
        """The solvers call these three; the driver sees each step anyway."""

    callback_accept_step = callback_reject_step = callback_step

    @torch.no_grad()
    def fastest_rate(self) -> float:
        """An estimate of the Jacobian's largest eigenvalue, from dopri5's two evaluations at a step's end."""
        (y0, f0), (y1, f1) = self._recent
        return float(self.flow.norm(f1 - f0) / self.flow.norm(y1 - y0))
