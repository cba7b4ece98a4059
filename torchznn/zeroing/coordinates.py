"""The fast route: solve the law for the errors alone, then recover the states at all times at once.

This is the network's own trajectory, transient included, as long as each error fixes its state.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.flow import Segment, Settings
from torchznn.core.jumps import fingerprint, locate_jumps
from torchznn.core.linalg import frobenius
from torchznn.core.sampled import Sampled
from torchznn.core.signals import values_of
from torchznn.zeroing.coefficients import Coefficients
from torchznn.zeroing.error_paths import ErrorPath
from torchznn.zeroing.problem import chunks
from torchznn.zeroing.regularity import Volumes, first_rank_change, rank_change_error, volumes, watch_times
from torchznn.zeroing.routes import Route, Unfit
from torchznn.zeroing.stages import Stage, States


class Jumps(Exception):
    """A function jumps at times that were not declared; they are the argument."""


class Unfinished(Exception):
    """The law alone could not be integrated; the cause is the `SolverError`."""


class ErrorCoordinates(Route):
    """For affine errors, each state comes from one batched solve."""

    def run(self) -> None:
        self.stats["method"] = "error coordinates"
        self.nested = any(stage.nested for stage in self.network.stages)
        signals = self.network.problem.signals
        self.moving = {name: x for name, x in signals.items() if not (x.constant or isinstance(x, Sampled))}
        states = self.start
        for segment in self.segments:
            states = self._cross(segment, states)

    def _cross(self, segment: Segment, start: States) -> States:
        outputs = self.outputs(segment).clip(segment.first, segment.last)
        times = watch_times(segment, outputs, self.settings, self.nested)
        repeats = np.bincount(np.searchsorted(times, outputs), minlength=len(times))
        first = {name: state[None] for name, state in start.items()}
        self.ranks = {}
        found, prints = [], []
        for chunk in chunks(len(times), self.size):
            c = self.coefficients(times[chunk])
            if chunk.start == 0:
                c = self.begin(c, first, segment, times)
            states = self._recover(c)
            if chunk.start == 0:
                # Exactly the start, without the rounding error of the way through E.
                states = {name: torch.cat([first[name], state[1:]]) for name, state in states.items()}
            self.record.add(c, states, np.repeat(np.arange(chunk.stop - chunk.start), repeats[chunk]))
            found.append(volumes(c))
            prints += [self._fingerprint([c.raw[name] for name in self.moving])] if self.moving else []
            self.stats["evaluations"] += chunk.stop - chunk.start
            self.report_progress(times[chunk.stop - 1])
            if not np.isfinite(found[-1].values).all():
                times = times[: chunk.stop]
                break
        pole = self._first_pole(times, prints)
        known = np.concatenate([part.values for part in found])
        before = max(int(np.searchsorted(times, pole)), 1)
        self.verify(segment, times[:before], Volumes(known[:before], found[0].names))
        if pole < np.inf:
            self.record.cut(int(np.searchsorted(self.times, pole)))
            raise SolverError(f"Stopped at t = {pole:.6g}: a coefficient has a pole there.", pole)
        self.stats["evaluations"] += sum(path.evaluations for path in self.paths)
        return {name: state[-1] for name, state in states.items()}

    def begin(self, c: Coefficients, first: States, segment: Segment, times: np.ndarray) -> Coefficients:
        """Start the law from the errors at the segment's start, which is the first time of `c`."""
        stages = self.network.stages
        self.watch(c)
        if all(stage.invertible(c, first) for stage in stages):
            self.keep_ranks(c)
        else:
            head = self.fix_ranks(segment)
            if not all(stage.invertible(head, first) for stage in stages):
                raise Unfit
            c = self.coefficients(times[: len(c.t)])
        head = c.head()
        self.paths = [self._path(stage, head, first, segment) for stage in stages]
        return c

    def verify(self, segment: Segment, times: np.ndarray, known: Volumes) -> None:
        """Make sure that the errors fixed the states between the times too."""
        measure = functools.partial(self.volumes, work=self._recover if self.nested else None)
        # Where a coefficient turns quickly, the search for jumps has had to look closer already.
        closer = np.setdiff1d(np.concatenate(self.looked[1:]), times) if self.looked[1:] else times[:0]
        if len(closer := closer[closer < times[-1]]) and known.names:
            places = np.searchsorted(times, closer)
            times = np.insert(times, places, closer)
            known = known._replace(values=np.insert(known.values, places, measure(closer).values, axis=0))
        if change := first_rank_change(measure, times, known):
            if change[1] in ("XA", "CZ") and change[0] - times[0] <= 1e-6 * (times[-1] - times[0]):
                # At first XA is AᵀA, which an ill-conditioned A makes too small to recover X from its error.
                raise Unfit
            self.record.cut(int(np.searchsorted(self.times, change[0] - 1e-9 * (change[0] - segment.start))))
            raise rank_change_error(*change)

    def state(self, stage: Stage, c: Coefficients, earlier: States, error: Tensor | None) -> Tensor:
        assert stage.recover is not None
        return stage.recover(c, earlier, error)

    def growth(self, stage: Stage, segment: Segment) -> float:
        """How many times larger than a change in the error the change in the state can be."""
        times, growth = np.linspace(segment.first, segment.last, 17), 1.0
        for chunk in chunks(len(times), self.size):
            c = self.coefficients(times[chunk])
            states: dict[str, Tensor] = {}
            for each in self.network.stages:
                states[each.name] = self.state(each, c, states, None)
            exact = states[stage.name]
            unit = torch.arange(exact.shape[-2] * exact.shape[-1], device=exact.device).square().sin().add(0.1)
            unit = unit.view(exact.shape[-2:]).to(exact)
            moved = frobenius(self.state(stage, c, states, unit) - exact) / frobenius(unit)
            growth = max(growth, float(moved.nan_to_num(0, 0).max()))
        return growth

    def _first_pole(self, times: np.ndarray, prints: list[np.ndarray]) -> float:
        """The time of the coefficients' first pole, or infinity. Undeclared jumps before it raise `Jumps`."""
        self.looked: list[np.ndarray] = []
        if not self.moving:
            return np.inf
        eps = max(torch.finfo(self.dtype).eps, *(signal.eps for signal in self.moving.values()))
        jumps, poles = locate_jumps(self._trace, times, np.concatenate(prints), eps)
        pole = min(poles, default=np.inf)
        # A jump within rounding error of a pole belongs to it.
        if jumps := [time for time in jumps if time < pole - 1e-9 * (times[-1] - times[0])]:
            raise Jumps(jumps)
        return pole

    def _fingerprint(self, values: list[Tensor]) -> np.ndarray:
        return functools.reduce(torch.add, map(fingerprint, values)).double().cpu().numpy()

    @torch.no_grad()
    def _trace(self, times: np.ndarray) -> np.ndarray:
        t, signals = torch.from_numpy(times).to(self.t.device), list(self.moving.values())
        size = self.network.problem.size
        self.looked.append(times)
        return np.concatenate([self._fingerprint(values_of(signals, t[chunk])) for chunk in chunks(len(t), size)])

    def _path(self, stage: Stage, head: Coefficients, first: States, segment: Segment) -> ErrorPath:
        network = self.network
        start = [stage.error(head, first)[0], *(first[name][0] for name in network.integrals[stage.name])]

        def moments(t: Tensor) -> list[Any]:
            return [stage.felt(moment) for moment in network.moments(t, self.dtype)]

        def settings() -> Settings:
            with torch.no_grad():
                growth = self.growth(stage, segment)
            # Tight enough to hold for the state that is recovered from the error.
            return self.settings_for(segment.stop - segment.start, atol=self.atol / growth)

        return ErrorPath(network.law, moments, start, head.t[0], settings)

    def _recover(self, c: Coefficients) -> dict[str, Tensor]:
        states: dict[str, Tensor] = {}
        for stage, path in zip(self.network.stages, self.paths, strict=True):
            try:
                error, *integrals = path(c.t)
            except SolverError as failure:
                raise Unfinished from failure
            # The first entry answers for most chunks, and spares a pass over the rest.
            vanished = not (error.requires_grad or error.reshape(-1)[0] or error.any())
            state = self.state(stage, c, states, None if vanished else error)
            states[stage.name] = state.expand(error.shape[0], *self.batch, -1, -1)
            states.update(zip(self.network.integrals[stage.name], integrals, strict=True))
        return states
