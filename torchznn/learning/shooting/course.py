"""A fit by multiple shooting, one step at a time, through stages that a subclass defines."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchznn.learning.data.windows import Windows
from torchznn.learning.shooting.dynamics import Dynamics
from torchznn.learning.shooting.problem import Iterate, Shooting
from torchznn.learning.shooting.series import Series
from torchznn.learning.shooting.stages import Members, Stage, windows_of
from torchznn.learning.training.course import Step, Training
from torchznn.learning.training.evidence import Anchor, Prior
from torchznn.learning.training.rehearsal import firmness, rehearsal

_SPAN = 5
_REHEARSAL = Stage(1, 128, 3000, 0)


@dataclass
class State:
    #: The fields of the `Members` before this stage, and of the `Iterate` within it.
    members: dict[str, Any]
    iterate: dict[str, Any] | None = None
    stage: int = 0
    #: The fields of the best `Members` that a stage has ended with, and their errors.
    best: dict[str, Any] | None = None
    best_errors: Tensor | None = None


class _Counter(torch.optim.Optimizer):
    """The members' weights are no parameters of a module, but Lightning counts a fit's steps by its optimiser's."""

    def step(self, closure: Any = None) -> Any:
        return closure()


class ShootingTraining(Training):
    """Under several processes, each takes the same steps on all windows."""

    state: State
    stages: list[Stage]
    #: The old model's own runs, for a warm start.
    rehearsed: Windows | None = None
    firmness: Tensor

    def rehearse(self) -> None:
        """Note what the model does, for a warm start to keep."""
        records = self.records.to(torch.float64, self.records.y.device)
        self.rehearsed, self.firmness = rehearsal(self.model, records), firmness(self.model, records)

    def series_of(self, records: Windows) -> Series:
        raise NotImplementedError

    def dynamics(self) -> Dynamics:
        """Those of the current stage."""
        raise NotImplementedError

    def entering(self, members: Members, stage: Stage) -> Members:
        """The members as this stage needs them."""
        return members

    def first_iterate(self, problem: Shooting, series: Series, members: Members) -> Iterate:
        raise NotImplementedError

    def members_after(self, problem: Shooting, members: Members, iterate: Iterate) -> Members:
        raise NotImplementedError

    def stage_ended(self, members: Members) -> dict[str, float]:
        """Take note of the members after a stage, and return what to log."""
        return {}

    def restore(self, stored: dict[str, Any]) -> None:
        super().restore(stored)
        self._problem: Shooting | None = None

    def place(self, device: torch.device) -> None:
        super().place(device)
        self.series = self.series_of(self.records)

    @property
    def finished(self) -> bool:
        return self.state.stage >= len(self.stages)

    @property
    def progress(self) -> float:
        done = sum(stage.epochs for stage in self.stages[: self.state.stage])
        done += len(self.state.iterate["losses"]) - 1 if self.state.iterate else 0
        return done / sum(stage.epochs for stage in self.stages)

    def build_optimizer(self) -> torch.optim.Optimizer:
        return _Counter(self.model.parameters(), {})

    def problem(self) -> Shooting:
        """That of the current stage, or of the last one."""
        if self._problem is None:
            stage, dynamics = self.stages[min(self.state.stage, len(self.stages) - 1)], self.dynamics()
            series = self.series.coarser(stage.factor)
            self._problem = Shooting(dynamics, series, windows_of(series, stage), Prior(dynamics.groups))
        return self._problem

    def members(self) -> Members:
        """The members as they are now."""
        members = Members(**self.state.members)
        if self.state.iterate is None or self.finished:
            return members
        return self.members_after(self.problem(), members, Iterate(**self.state.iterate))

    def _anchor(self, members: Members, balance: Tensor) -> Anchor:
        assert self.rehearsed is not None
        dynamics, series = self.problem().dynamics, self.series_of(self.rehearsed.to(torch.float64, balance.device))
        problem = Shooting(dynamics, series, windows_of(series, _REHEARSAL), Prior(dynamics.groups))
        starts = members.starts.new_zeros(1, len(series.lengths), dynamics.states)
        iterate = self.first_iterate(problem, series, dataclasses.replace(members, starts=starts))
        iterate = dataclasses.replace(
            iterate, balance=balance * self.firmness.to(balance), losses=[torch.ones_like(iterate.noise)]
        )
        return Anchor(members.weights, problem.normal(iterate, 0 * iterate.damping).curvature[0], dynamics.inner)

    @torch.no_grad()
    def epoch(self, optimizer: torch.optim.Optimizer, step: Step | None = None) -> dict[str, float]:
        state, stage = self.state, self.stages[self.state.stage]
        if state.iterate is None:
            members = self.entering(Members(**state.members), stage)
            first = self.first_iterate(self.problem(), self.series.coarser(stage.factor), members)
            state.members, state.iterate = vars(members), vars(first)
        problem, iterate = self.problem(), Iterate(**state.iterate)
        problem.leave_out(~iterate.x.isfinite().flatten(2).all(2).any(0))
        if self.rehearsed is not None and not isinstance(problem.prior, Anchor):
            problem.prior = self._anchor(Members(**state.members), iterate.balance)
        iterate = problem.step(iterate)
        (step or optimizer.step)(closure=lambda: float(iterate.losses[-1].mean()))
        state.iterate = vars(iterate)
        error = (iterate.errors.square().sum((1, 2, 3)) / problem.total).sqrt().median()
        metrics = {"train/error": float(error), "train/window": stage.factor * iterate.errors.shape[2]}
        if len(iterate.losses) > stage.epochs or iterate.converged(self.options.tolerance, _SPAN):
            members = self.members()
            metrics |= self.stage_ended(members)
            state.members, state.stage = vars(members), state.stage + 1
            if not self.finished:
                state.iterate, self._problem = None, None
        return metrics
