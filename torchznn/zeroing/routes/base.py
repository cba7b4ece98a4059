"""The ways from a network's start to its trajectory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Segment, Settings, by_time, segments
from torchznn.zeroing.assembly import Assembly
from torchznn.zeroing.error_functions.base import Modes, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.problems.base import chunks
from torchznn.zeroing.problems.descent import Descent
from torchznn.zeroing.routes.measure import Measurements
from torchznn.zeroing.routes.rank_check import Volumes, first_rank_change, volumes, watch_times
from torchznn.zeroing.routes.vector_field import NetworkFlow


class Unfit(Exception):
    """This route cannot vouch for the trajectory, so the next one must take over."""


class Route:
    """One run of a network from `start` through the times `t`. It fills `record` and `stats`."""

    def __init__(self, assembly: Assembly, start: States, t: Tensor, settings: Settings) -> None:
        self.assembly, self.start, self.t, self.settings = assembly, start, t, settings
        self.times = t.cpu().numpy()
        self.dtype, self.batch = start["Y"].dtype, start["Y"].shape[:-2]
        self.size = assembly.problem.size + sum(state.numel() for state in start.values())
        self.segments = segments(float(self.times[0]), float(self.times[-1]), settings.breakpoints)
        self.measurements = Measurements(assembly, t, self.batch)
        self.stats: dict[str, Any] = {"method": settings.method, "evaluations": 0}
        self.ranks: dict[str, Tensor] = {}

    def run(self) -> None:
        raise TypeError(f"{type(self).__name__} must define run.")

    @functools.cached_property
    def atol(self) -> float:
        """The default is meant for unknowns near 1, and shrinks with one that is far smaller."""
        if self.settings.atol_given:
            return self.settings.atol
        sizes = self.assembly.problem.scale(
            self.coefficients(self.times[0] + np.ptp(self.times) * np.array([0, 0.38, 1]))
        )
        least = 1.0 if sizes is None else float(sizes.detach().amax(0).where(sizes.amax(0) > 0, 1).min())
        return self.settings.atol * min(1.0, max(1e3 * least, 1e-20))

    def settings_for(self, length: float, **changes: Any) -> Settings:
        """The settings for a stretch of the run."""
        share = length / (self.times[-1] - self.times[0] or 1)
        least_steps = math.ceil(self.settings.least_steps * share)
        return dataclasses.replace(
            self.settings, **{"least_steps": least_steps, "atol": self.atol, "progress": None, **changes}
        )

    def coefficients(self, times: np.ndarray) -> Coefficients:
        t = torch.from_numpy(times).to(self.t.device)
        return self.assembly.problem.coefficients(t, self.dtype, len(self.batch), self.ranks)

    def fix_ranks(self, segment: Segment) -> Coefficients:
        """The coefficients at a segment's start, whose ranks hold for the rest of it."""
        self.ranks = {}
        c = self.coefficients(np.array([segment.first]))
        self.watch(c)
        self.keep_ranks(c)
        return c

    def watch(self, c: Coefficients) -> None:
        for function in self.assembly.error_functions:
            function.watch(c)

    def keep_ranks(self, c: Coefficients) -> None:
        self.ranks = {name: factor.rank[:1] for name, factor in c.factors.items() if factor.rank is not None}

    def volumes(self, times: np.ndarray, work: Callable[[Coefficients], Any] | None = None) -> Volumes:
        parts = []
        with torch.no_grad():
            for chunk in chunks(len(times), self.size):
                c = self.coefficients(times[chunk])
                (work or self.watch)(c)
                parts.append(volumes(c))
        return Volumes(np.concatenate([part.values for part in parts]), parts[0].names)

    def outputs(self, segment: Segment) -> np.ndarray:
        """The output times of a segment. One at a breakpoint belongs to the segment after it."""
        last = segment is self.segments[-1]
        return self.times[(self.times >= segment.start) & ((self.times < segment.stop) | last)]

    def rank_change_error(self, time: float, name: str) -> SolverError:
        return SolverError(f"Stopped at t = {time:.6g}: {self.assembly.explain_rank_change(name)}", time)

    def report_progress(self, time: float) -> None:
        if self.settings.progress and len(self.times) > 1:
            self.settings.progress((time - self.times[0]) / (self.times[-1] - self.times[0]))


class Integration(Route):
    """The network's own field under torchdiffeq, up to the first change of rank."""

    def run(self) -> None:
        y = self.assembly.pack(self.start)
        for segment in self.segments:
            change = None
            if self.fix_ranks(segment).factors and not self.assembly.problem.constant:
                change = first_rank_change(self.volumes, watch_times(segment, np.zeros(0), self.settings))
            outputs = self.outputs(segment)
            ends = [segment.start, segment.stop]
            if change:
                # Just before a pole the steps shrink without end, and the state has lost its accuracy.
                outputs, ends = outputs[outputs < change[0] - 1e-6 * (change[0] - segment.start)], ends[:1]
            times = np.unique(np.concatenate([ends, outputs]))
            flow = NetworkFlow(self.assembly, y, self.ranks, self.settings)
            try:
                states = self._integrate(flow, y, times)
            except SolverError as error:
                self._record(times, error.partial, outputs)
                raise
            self._record(times, states, outputs)
            if change:
                raise self.rank_change_error(*change)
            y = states[-1]

    def _integrate(self, flow: NetworkFlow, y: Tensor, times: np.ndarray) -> Tensor:
        first, length = times[0], times[-1] - times[0]
        settings = self.settings_for(
            length,
            max_steps=max(self.settings.max_steps - self.stats.get("steps", 0), 1),
            progress=self.settings.progress and (lambda share: self.report_progress(first + share * length)),
        )
        states, stats = integrate(flow, y, torch.from_numpy(times).to(y.device), settings)
        for name, value in stats.items():
            self.stats[name] = value + self.stats.get(name, 0) if isinstance(value, int) else value
        return states

    def _record(self, times: np.ndarray, states: Tensor, outputs: np.ndarray) -> None:
        first = int(np.searchsorted(times, outputs[0])) if len(outputs) else len(times)
        states = states[first : first + len(outputs)]
        for chunk in chunks(len(states), self.size):
            self.measurements.add(self.coefficients(outputs[chunk]), self.assembly.unpack(states[chunk]))


class Modal(Route):
    """Constant coefficients under the linear law, for networks that descend: each mode decays at its own rate."""

    def run(self) -> None:
        assembly, (function,) = self.assembly, self.assembly.error_functions
        c = self.fix_ranks(self.segments[0])
        modes = function.modes(by_time(function.prepare(c), 1)[0])
        if not isinstance(modes, Modes):
            raise Unfit
        start, rates = self.start["Y"], modes.rates.double().clamp(min=1e-150)
        # GNN may never come near an ill-conditioned solution, so its way is measured from its first gradient.
        descends = isinstance(function, Descent)
        way = function.error(c, self.start) if descends else start - assembly.problem.direct(c)
        for chunk in chunks(len(self.t), self.size):
            elapsed = (self.t[chunk] - self.t[0]).view(-1, *[1] * start.ndim)
            share = torch.expm1(-elapsed * assembly.law.gain.to(elapsed)[..., None, None] * rates)
            states = start + modes.scale((share / rates if descends else share).to(modes.rates.dtype), way)
            self.measurements.add(self.coefficients(self.times[chunk]), {"Y": states})
        self.stats["method"] = "closed form"
