"""The fast route: solve the law for the errors alone, then recover the states at all times at once.

This is the network's own trajectory, transient included, as long as each error fixes its state.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.linalg import frobenius
from torchznn.core.ode.flow import Segment, Settings, by_time
from torchznn.core.signals.base import values_of
from torchznn.core.signals.jumps import fingerprint, locate_jumps
from torchznn.core.signals.sampled import Sampled
from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.problems.base import chunks
from torchznn.zeroing.routes.base import Route, Unfit
from torchznn.zeroing.routes.law_solution import ErrorPath
from torchznn.zeroing.routes.rank_check import Volumes, first_rank_change, volumes, watch_times


class Jumps(Exception):
    """A function jumps at times that were not declared; they are the argument."""


class Unfinished(Exception):
    """The law alone could not be integrated; the cause is the `SolverError`."""


class ErrorCoordinates(Route):
    """For affine errors, each state comes from one batched solve."""

    def run(self) -> None:
        self.stats["method"] = "error coordinates"
        self.nested = any(function.nested for function in self.assembly.error_functions)
        signals = self.assembly.problem.signals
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
            self.measurements.add(c, states, np.repeat(np.arange(chunk.stop - chunk.start), repeats[chunk]))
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
            self.measurements.cut(int(np.searchsorted(self.times, pole)))
            raise SolverError(f"Stopped at t = {pole:.6g}: a coefficient has a pole there.", pole)
        self.stats["evaluations"] += sum(path.evaluations for path in self.paths)
        return {name: state[-1] for name, state in states.items()}

    def begin(self, c: Coefficients, first: States, segment: Segment, times: np.ndarray) -> Coefficients:
        """Start the law from the errors at the segment's start, which is the first time of `c`."""
        error_functions = self.assembly.error_functions
        self.watch(c)
        if all(function.invertible(c, first) for function in error_functions):
            self.keep_ranks(c)
        else:
            head = self.fix_ranks(segment)
            if not all(function.invertible(head, first) for function in error_functions):
                raise Unfit
            c = self.coefficients(times[: len(c.t)])
        head = c.head()
        self.paths = [self._path(function, head, first, segment) for function in error_functions]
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
            self.measurements.cut(int(np.searchsorted(self.times, change[0] - 1e-9 * (change[0] - segment.start))))
            raise self.rank_change_error(*change)

    def state(self, function: ErrorFunction, c: Coefficients, earlier: States, error: Tensor | None) -> Tensor:
        return function.recover(c, earlier, error)

    def growth(self, function: ErrorFunction, segment: Segment) -> float:
        """How many times larger than a change in the error the change in the state can be."""
        times, growth = np.linspace(segment.first, segment.last, 17), 1.0
        for chunk in chunks(len(times), self.size):
            c = self.coefficients(times[chunk])
            states: dict[str, Tensor] = {}
            for each in self.assembly.error_functions:
                states[each.name] = self.state(each, c, states, None)
            exact = states[function.name]
            unit = torch.arange(exact.shape[-2] * exact.shape[-1], device=exact.device).square().sin().add(0.1)
            unit = unit.view(exact.shape[-2:]).to(exact)
            moved = frobenius(self.state(function, c, states, unit) - exact) / frobenius(unit)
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
        size = self.assembly.problem.size
        self.looked.append(times)
        return np.concatenate([self._fingerprint(values_of(signals, t[chunk])) for chunk in chunks(len(t), size)])

    def _path(self, function: ErrorFunction, head: Coefficients, first: States, segment: Segment) -> ErrorPath:
        assembly = self.assembly
        start = [function.error(head, first)[0], *(first[name][0] for name in assembly.integrals[function.name])]

        def moments(t: Tensor) -> list[Any]:
            return by_time(function.felt(assembly.moment(t, self.dtype, len(self.batch))), len(t))

        def settings() -> Settings:
            with torch.no_grad():
                growth = self.growth(function, segment)
            # Tight enough to hold for the state that is recovered from the error.
            return self.settings_for(segment.stop - segment.start, atol=self.atol / growth)

        return ErrorPath(assembly.law, moments, start, head.t[0], settings)

    def _recover(self, c: Coefficients) -> dict[str, Tensor]:
        states: dict[str, Tensor] = {}
        for function, path in zip(self.assembly.error_functions, self.paths, strict=True):
            try:
                error, *integrals = path(c.t)
            except SolverError as failure:
                raise Unfinished from failure
            # The first entry answers for most chunks, and spares a pass over the rest.
            vanished = not (error.requires_grad or error.reshape(-1)[0] or error.any())
            state = self.state(function, c, states, None if vanished else error)
            states[function.name] = state.expand(error.shape[0], *self.batch, -1, -1)
            states.update(zip(self.assembly.integrals[function.name], integrals, strict=True))
        return states
