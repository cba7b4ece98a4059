"""Choosing a route, and turning what it found into a solution or an error."""

import dataclasses

from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.ode.collocation.method import METHOD as COLLOCATION
from torchznn.core.ode.flow import Settings
from torchznn.core.results.solution import Solution
from torchznn.zeroing.assembly import Assembly
from torchznn.zeroing.error_functions.base import States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.routes.base import NotApplicable, Route
from torchznn.zeroing.routes.central_path import CentralPath
from torchznn.zeroing.routes.collocated import Collocated
from torchznn.zeroing.routes.continued import Continued
from torchznn.zeroing.routes.error_coordinates import ErrorCoordinates
from torchznn.zeroing.routes.modal import Modal
from torchznn.zeroing.routes.stepping import Stepping

#: The fastest first. The last suits every network and always applies.
_ROUTES: list[type[Route]] = [ErrorCoordinates, CentralPath, Continued, Modal, Collocated, Stepping]


def _candidates(assembly: Assembly, settings: Settings) -> list[type[Route]]:
    if settings.step_size is not None or settings.method not in ("auto", COLLOCATION):
        return [Stepping]
    routes = [Collocated, Stepping] if settings.method == COLLOCATION else _ROUTES
    return [route for route in routes if route.suits(assembly, settings)]


def run_network(assembly: Assembly, start: States, t: Tensor, settings: Settings) -> Solution:
    """The solution by the first route that applies, marked where members failed. If all did, it raises."""
    heads: dict[float, Coefficients] = {}
    for kind in _candidates(assembly, settings):
        route = kind(assembly, start, t, settings, heads)
        try:
            outcome = route.run()
        except SolverError as error:
            route.failures.add(True, route.times[0] if error.time is None else error.time, str(error))
            outcome = None
        if not isinstance(outcome, NotApplicable):
            break
    return _solution(route)


def _solution(route: Route) -> Solution:
    failures, measurements = route.failures, route.measurements
    if not measurements.filled:
        start = {name: state[None] for name, state in route.start.items()}
        measurements.add(route.coefficients(route.times[:1]), start)
    for row, members in measurements.overflows():
        time = float(route.times[row])
        reason = f"The state overflows, or the problem is too near singular, at t = {time:.6g}."
        failures.add(members & ~failures.lost(time), time, reason)
    if not failures:
        return measurements.solution(route.stats)
    nobody_left = failures.mask.all()
    if nobody_left:
        measurements.cut(sum(not failures.lost(time).all() for time in route.times))
    solution = failures.mark(measurements.solution(route.stats))
    advice = route.assembly.problem.advice
    reports = [{**report, "reason": report["reason"] + advice} for report in solution.failures]
    solution = dataclasses.replace(solution, failures=reports)
    if nobody_left:
        first = min(reports, key=lambda report: report["time"])
        raise SolverError(first["reason"], first["time"], solution)
    return solution
