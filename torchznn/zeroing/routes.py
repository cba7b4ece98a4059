"""The ways from a network's start to its trajectory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.flow import Segment, Settings, segments
from torchznn.core.functions import Function
from torchznn.core.integrate import integrate
from torchznn.core.jumps import fingerprint, locate_jumps
from torchznn.core.linalg import frobenius
from torchznn.zeroing.coefficients import Coefficients
from torchznn.zeroing.error_paths import ErrorPath
from torchznn.zeroing.field import NetworkFlow
from torchznn.zeroing.problem import chunks
from torchznn.zeroing.record import Record
from torchznn.zeroing.regularity import Volumes, first_rank_change, rank_change_error, volumes, watch_times
from torchznn.zeroing.stages import Stage, States

if TYPE_CHECKING:
    from torchznn.zeroing.network import Network


class Route:
    """One run of a network from `start` through the times `t`. It fills `record` and `stats`."""

    def __init__(self, network: "Network", start: States, t: Tensor, settings: Settings) -> None:
        self.network, self.start, self.t, self.settings = network, start, t, settings
        self.times = t.cpu().numpy()
        self.dtype, self.batch = start["Y"].dtype, start["Y"].shape[:-2]
        self.size = network.problem.size + sum(state.numel() for state in start.values())
        self.segments = segments(float(self.times[0]), float(self.times[-1]), settings.breakpoints)
        self.record = Record(network, t, self.batch)
        self.stats: dict[str, Any] = {"method": settings.method, "evaluations": 0}
        self.ranks: dict[str, Tensor] = {}

    def coefficients(self, times: np.ndarray) -> Coefficients:
        t = torch.from_numpy(times).to(self.t.device)
        return self.network.problem.coefficients(t, self.dtype, len(self.batch), self.ranks)

    def fix_ranks(self, segment: Segment) -> Coefficients:
        """The coefficients at a segment's start, whose ranks hold for the rest of it."""
        self.ranks = {}
        c = self.coefficients(np.array([segment.first]))
        for stage in self.network.stages:
            stage.watch(c)
        self.ranks = {name: factor.rank for name, factor in c.factors.items() if factor.rank is not None}
        return c

    def volumes(self, times: np.ndarray, work: Callable[[Coefficients], Any] | None = None) -> Volumes:
        parts = []
        with torch.no_grad():
            for chunk in chunks(len(times), self.size):
                c = self.coefficients(times[chunk])
                for task in [work] if work else [stage.watch for stage in self.network.stages]:
                    task(c)
                parts.append(volumes(c))
        return Volumes(np.concatenate([part.values for part in parts]), parts[0].names)

    def outputs(self, segment: Segment) -> np.ndarray:
        """The output times of a segment. One at a breakpoint belongs to the segment after it."""
        last = segment is self.segments[-1]
        return self.times[(self.times >= segment.start) & ((self.times < segment.stop) | last)]

    def report_progress(self, time: float) -> None:
        if self.settings.progress and len(self.times) > 1:
            self.settings.progress((time - self.times[0]) / (self.times[-1] - self.times[0]))


class Integration(Route):
    """The network's own field under torchdiffeq, up to the first change of rank."""

    def run(self) -> None:
        y = self.network.pack(self.start)
        for segment in self.segments:
            change = None
            if self.fix_ranks(segment).factors and not self.network.problem.constant:
                change = first_rank_change(self.volumes, watch_times(segment, np.zeros(0), self.settings))
            outputs = self.outputs(segment)
            ends = [segment.start, segment.stop]
            if change:
                # Just before a pole the steps shrink without end, and the state has lost its accuracy.
                outputs, ends = outputs[outputs < change[0] - 1e-6 * (change[0] - segment.start)], ends[:1]
            times = np.unique(np.concatenate([ends, outputs]))
            flow = NetworkFlow(self.network, y, self.ranks, self.settings)
            try:
                states = self._integrate(flow, y, times)
            except SolverError as error:
                self._record(times, error.partial, outputs)
                raise
            self._record(times, states, outputs)
            if change:
                raise rank_change_error(*change)
            y = states[-1]

    def _integrate(self, flow: NetworkFlow, y: Tensor, times: np.ndarray) -> Tensor:
        first, length = times[0], times[-1] - times[0]
        settings = dataclasses.replace(
            self.settings,
            max_steps=max(self.settings.max_steps - self.stats.get("steps", 0), 1),
            least_steps=math.ceil(self.settings.least_steps * length / (self.times[-1] - self.times[0] or 1)),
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
            self.record.add(self.coefficients(outputs[chunk]), self.network.unpack(states[chunk]))


class Modal(Route):
    """Constant coefficients under the linear law, for networks that descend: each mode decays at its own rate."""

    def run(self) -> None:
        network, (stage,) = self.network, self.network.stages
        c = self.fix_ranks(self.segments[0])
        modes = stage.modes([None if part is None else part[0] for part in stage.prepare(c)])
        assert modes is not None
        # In a null space the offset from any one solution stays as it is.
        target = network.problem.direct(c)
        rates = modes.rates.where(
            modes.rates > 1e-13 * modes.rates.amax((-2, -1), keepdim=True) * network.deficient(c), 0
        )
        for chunk in chunks(len(self.t), self.size):
            elapsed = (self.t[chunk] - self.t[0]).view(-1, *[1] * self.start["Y"].ndim)
            decay = torch.exp(-elapsed * network.law.gain.to(elapsed)[..., None, None] * rates).to(rates.dtype)
            states = target + modes.scale(decay, self.start["Y"] - target)
            self.record.add(self.coefficients(self.times[chunk]), {"Y": states})
        self.stats["method"] = "closed form"


class Singular(Exception):
    """A segment begins where the error does not fix the state."""


class Jumps(Exception):
    """A function jumps at times that were not declared; they are its argument."""


class ErrorCoordinates(Route):
    """Solve the law for the errors alone, and recover the states from them at all times at once.

    This is the network's trajectory, transient included, as long as each error fixes its state.
    """

    def run(self) -> None:
        self.stats["method"] = "error coordinates"
        self.functions = [signal for signal in self.network.problem.signals.values() if isinstance(signal, Function)]
        states = self.start
        for segment in self.segments:
            states = self._cross(segment, states)

    def _cross(self, segment: Segment, start: States) -> States:
        network, c = self.network, self.fix_ranks(segment)
        first = {name: state[None] for name, state in start.items()}
        if not all(stage.invertible(c, first) for stage in network.stages):
            raise Singular
        self.paths = [self._path(stage, c, first, segment) for stage in network.stages]
        nested = any(stage.nested for stage in network.stages)
        outputs = self.outputs(segment).clip(segment.first, segment.last)
        times = watch_times(segment, outputs, self.settings, nested)
        repeats = np.bincount(np.searchsorted(times, outputs), minlength=len(times))
        found, prints = [], []
        for chunk in chunks(len(times), self.size):
            c = self.coefficients(times[chunk])
            states = self._recover(c)
            if chunk.start == 0:
                states = {name: torch.cat([first[name], state[1:]]) for name, state in states.items()}
            self.record.add(c, states, np.repeat(np.arange(len(c.t)), repeats[chunk]))
            found.append(volumes(c))
            if self.functions:
                prints.append(self._fingerprint(c))
            self.stats["evaluations"] += len(c.t)
            self.report_progress(times[chunk.stop - 1])
            if not np.isfinite(found[-1].values).all():
                times = times[: chunk.stop]
                break
        if prints:
            trace = lambda t: self._fingerprint(self.coefficients(t.cpu().numpy()))  # noqa: E731
            if jumps := locate_jumps(trace, torch.from_numpy(times), torch.cat(prints)):
                raise Jumps(jumps)
        known = Volumes(np.concatenate([part.values for part in found]), found[0].names)
        measure = functools.partial(self.volumes, work=self._recover if nested else None)
        if change := first_rank_change(measure, times, known):
            self.record.cut(int(np.searchsorted(self.times, change[0] - 1e-9 * (change[0] - segment.start))))
            raise rank_change_error(*change)
        self.stats["evaluations"] += sum(path.evaluations for path in self.paths)
        return {name: state[-1] for name, state in states.items()}

    def _fingerprint(self, c: Coefficients) -> Tensor:
        return functools.reduce(torch.add, [fingerprint(value) for value in c.values.values()]).expand(len(c.t))

    def _path(self, stage: Stage, c: Coefficients, first: States, segment: Segment) -> ErrorPath:
        network = self.network
        start = [stage.error(c, first)[0], *(first[name][0] for name in network.integrals[stage.name])]

        def moments(t: Tensor) -> list[Any]:
            found = network.moments(t, self.dtype)
            return found if stage.name == "Y" else [moment._replace(noise=None) for moment in found]

        return ErrorPath(network.law, moments, start, c.t[0], functools.partial(self._law_settings, stage, segment))

    @torch.no_grad()
    def _law_settings(self, stage: Stage, segment: Segment) -> Settings:
        """Tolerances for an error, tight enough that they hold for the state recovered from it."""
        times, growth = np.linspace(segment.first, segment.last, 17), 1.0
        for chunk in chunks(len(times), self.size):
            c, states = self.coefficients(times[chunk]), {}
            for each in self.network.stages:
                states[each.name] = _recover(each, c, states, None)
            exact = states[stage.name]
            unit = torch.arange(exact.shape[-2] * exact.shape[-1], device=exact.device).square().sin().add(0.1)
            unit = unit.view(exact.shape[-2:]).to(exact)
            moved = frobenius(_recover(stage, c, states, unit) - exact) / frobenius(unit)
            growth = max(growth, float(moved.nan_to_num(0, 0).max()))
        least = math.ceil(self.settings.least_steps * (segment.stop - segment.start) / (np.ptp(self.times) or 1))
        return dataclasses.replace(self.settings, atol=self.settings.atol / growth, progress=None, least_steps=least)

    def _recover(self, c: Coefficients) -> dict[str, Tensor]:
        states: dict[str, Tensor] = {}
        for stage, path in zip(self.network.stages, self.paths, strict=True):
            try:
                error, *integrals = path(c.t)
            except SolverError as failure:
                self.record.cut(int(np.searchsorted(self.times, float(c.t[0]))))
                raise Unfinished from failure
            state = _recover(stage, c, states, error if error.requires_grad or error.any() else None)
            states[stage.name] = state.expand(len(c.t), *self.batch, -1, -1)
            states.update(zip(self.network.integrals[stage.name], integrals, strict=True))
        return states


class Unfinished(Exception):
    """The law alone could not be integrated; the cause is the `SolverError`."""


def _recover(stage: Stage, c: Coefficients, states: States, error: Tensor | None) -> Tensor:
    assert stage.recover is not None
    return stage.recover(c, states, error)
