"""`solve`, and the interface through which a system tells it what it can do."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode.adapter import method_names
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.failures import Failures, indices, members_error, padded
from torchznn.core.ode.flow import Flow, Settings
from torchznn.core.results.solution import Solution
from torchznn.core.signals.base import signals_of
from torchznn.core.tensors import KeepsComplex, as_tensor, as_times, choice, count, own_dtype, positive, time_list

TOLERANCES = {torch.float64: (1e-8, 1e-10), torch.float32: (1e-5, 1e-6)}


class System(KeepsComplex):
    """A dynamical system y' = forward(t, y) that `solve` can run.

    Write `forward`. Override the other methods to check a start, to report errors, or to take a better route.

    >>> class Decay(tz.System):
    ...     def forward(self, t, y):
    ...         return -y
    >>> round(tz.solve(Decay(), [1.0], [0.0, 1.0]).y[-1].item(), 6)
    0.367879
    """

    #: How many trailing dimensions of the state belong to one member of a batch.
    state_dims = 1

    def initial_state(self, y0: Any, t0: Any) -> Any:
        """The checked state at `t0`: a tensor, or a tuple that begins with one."""
        return as_tensor(y0, "y0")

    def evolve(self, state: Any, t: Tensor, settings: Settings) -> Solution:
        """Run from `initial_state` through the float64 times `t`.

        If only some members of a batch fail, return the solution as `Failures.mark` gives it.
        """

        def rate(time: Tensor, y: Tensor) -> Tensor:
            return self(time.to(y.real.dtype), y)

        # A real start would drop the imaginary part of a complex field.
        first = rate(t[0], state)
        state = state.to(torch.promote_types(state.dtype, first.dtype))
        state = torch.broadcast_tensors(state, first)[0]
        flow = Flow(rate, max(state.ndim - self.state_dims, 0))
        failures = Failures(state.shape[: flow.batch_dims])
        try:
            states, stats = integrate(flow, state, t, settings, failures)
        except SolverError as error:
            partial = self.report(t[: len(error.partial)], error.partial, {"method": settings.method})
            error.partial = failures.mark(partial)
            raise
        return failures.mark(self.report(t, states, stats))

    def report(self, t: Tensor, states: Tensor, stats: dict[str, Any]) -> Solution:
        """The solution for states (T, ...), with whatever errors the system measures."""
        return Solution(t, states, stats=stats)


class _Field(System):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def initial_state(self, y0: Any, t0: Any) -> Tensor:
        state = super().initial_state(y0, t0)
        # Nothing says that the members of a plain function's batch are independent.
        self.state_dims = state.ndim
        return state

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        rate = as_tensor(self.function(t, y), "The value of f(t, y)", y.real.dtype, finite=False)
        if rate.shape != y.shape and rate.numel() != 1:
            raise InputError(f"f(t, y) must have the shape of y, {tuple(y.shape)}; it has {tuple(rate.shape)}.")
        return rate.reshape(()).expand(y.shape) if rate.shape != y.shape else rate


def solve(
    system: System | Callable[[Tensor, Tensor], Tensor],
    y0: Any,
    t: Any,
    *,
    method: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
    step_size: float | None = None,
    max_step: float | None = None,
    max_steps: int = 100_000,
    breakpoints: Iterable[float] = (),
    progress: Callable[[float], None] | None = None,
    on_failure: str = "raise",
) -> Solution:
    """Run a system from y(t[0]) = y0 and return its state at the times `t`.

    Args:
        system: a network, or any function f(t, y) for y' = f(t, y).
        y0: the start, (*batch, ...). None takes the system's own default where it has one.
        t: increasing times, (T,).
        method: "auto" takes the fastest route that gives the system's trajectory. The name of a torchdiffeq
            method, or "radau" for stiff systems, integrates the system's own field with that method.
        rtol: relative tolerance; 1e-8 in float64 and 1e-5 in float32 by default.
        atol: absolute tolerance; 1e-10 in float64 and 1e-6 in float32 by default, and less for a zeroing
            network whose coefficients make its unknown small.
        step_size: for a fixed-step method. Without it the step is halved until the tolerances hold.
        max_step: the longest step of an adaptive method.
        max_steps: the budget of steps for the whole run.
        breakpoints: times at which something jumps, beyond those that the system's signals declare.
        progress: called with the share of the run that is done.
        on_failure: "raise", or "mask" to get a solution in which members that fail are NaN from then on, and
            are marked in its `failed`.

    Raises:
        SolverError: at a pole, a rank change or a spent budget, with the `time` and the `partial` solution.
            If only some members of a batch fail, it names those `members`, and `partial` holds the others whole.

    >>> problem = tz.MatrixEquation(A=[["2 + sin(t)"]], B=[[1.0]])
    >>> sol = tz.solve(tz.GZNN(problem, gain=10.0), None, torch.linspace(0, 5, 51))
    >>> sol.stats["method"], bool(sol.residual[-1] < 1e-12)
    ('error coordinates', True)
    """
    inert = not callable(system) or getattr(type(system), "forward", None) is nn.Module.forward
    if inert and not isinstance(system, System):
        raise InputError(
            f"solve takes a network, such as tz.ZNN(problem), or a function f(t, y); got {type(system).__name__}."
        )
    if not isinstance(system, System):
        system = _Field(system)
    masks = choice(on_failure, "on_failure", ("raise", "mask")) == "mask"
    times = as_times(t)
    start, stop = float(times[0]), float(times[-1])
    signals = signals_of(system, inner=True)
    if any(math.isfinite(signal.span[1]) for signal in signals):
        for signal in signals_of(system):
            signal.require_span(start, stop)
    state = system.initial_state(y0, times[0])
    lead = state if isinstance(state, Tensor) else state[0]
    default_rtol, default_atol = TOLERANCES[lead.real.dtype]
    longest = math.inf if max_step is None else positive(max_step, "max_step")
    settings = Settings(
        method=choice(method, "method", ["auto", *method_names()]),
        rtol=default_rtol if rtol is None else positive(rtol, "rtol", zero=True),
        atol=default_atol if atol is None else positive(atol, "atol"),
        step_size=None if step_size is None else positive(step_size, "step_size"),
        max_steps=count(max_steps, "max_steps"),
        max_step=min([longest, *(signal.max_step for signal in signals)]),
        breakpoints=(
            *time_list(breakpoints),
            *(time for signal in signals for time in signal.breakpoints(start, stop)),
        ),
        progress=progress,
        atol_given=atol is not None,
    )
    times = times.to(lead.device)
    try:
        solution = system.evolve(state, times, settings)
    except SolverError as error:
        if not isinstance(error.partial, Solution):
            raise
        batch = _batch_shape(system, error.partial)
        if not masks:
            error.members = indices(np.ones(batch, bool)) if batch else None
            raise
        solution = padded(error, times, batch)
    solution.t = solution.t.to(own_dtype(t) or torch.float64)
    return _checked(system, solution, masks) if isinstance(solution, Solution) else solution


def _batch_shape(system: System, solution: Solution) -> tuple[int, ...]:
    if solution.failed is not None:
        return tuple(solution.failed.shape)
    if solution.residual is not None:
        return tuple(solution.residual.shape[1:])
    return tuple(solution.y.shape[1 : max(solution.y.ndim - system.state_dims, 1)])


def _checked(system: System, solution: Solution, masks: bool) -> Solution:
    """The solution with its mask if that was asked for; otherwise without one, and only if no member failed."""
    if masks:
        return Failures(_batch_shape(system, solution)).mark(solution) if solution.failed is None else solution
    if solution.failures:
        raise members_error(solution)
    solution.failed = None
    return solution
