"""The default task: one network on one problem."""

import itertools
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.linalg import frobenius
from torchznn.core.ode.solve import solve as solve_system
from torchznn.core.results.plotting import draw_entries, draw_norm
from torchznn.core.results.solution import Solution
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, choice, count
from torchznn.experiments.runtime import workloads
from torchznn.experiments.runtime.config import build, plain
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.experiments.runtime.schema import Settings
from torchznn.zeroing.base import Network
from torchznn.zeroing.problems.base import Problem
from torchznn.zeroing.problems.equation import Equation

#: A distance to the solution below this counts as settled.
SETTLED = 1e-3
#: An error has settled only if it stays below the level for at least this share of the run.
MIN_SETTLED_SHARE = 0.1
#: And for this many times as long as any earlier dip below the level, after which it rose again.
DIP_MARGIN = 2.0


@dataclass(kw_only=True)
class TimeSettings:
    start: float | None
    stop: float | None
    points: int


@dataclass(kw_only=True)
class SolverSettings:
    method: str
    rtol: float | None
    atol: float | None
    step_size: float | None
    max_steps: int


@dataclass(kw_only=True)
class SimulationSettings(Settings):
    """What conf/zeroing.yaml holds."""

    start: Any
    dtype: str
    time: TimeSettings
    solver: SolverSettings


@dataclass(kw_only=True)
class SolveSettings(SimulationSettings):
    problem: Any = None
    model: Any = None
    activation: Any = None
    noise: Any = None


def square_root(S: Any) -> Equation:
    """X² = S(t) for a symmetric positive definite S."""
    signal = as_signal(S, "S")

    def root(t: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(signal(t))
        return vectors * values.sqrt() @ vectors.mH

    return Equation(lambda t, X: X @ X - signal(t).to(X), shape=signal.shape, solution=root)


def output_times(config: SimulationSettings, problem: Problem) -> Tensor:
    spans = [signal.span for signal in problem.signals.values() if math.isfinite(signal.span[1])]
    defaults = (max(span[0] for span in spans), min(span[1] for span in spans)) if spans else (0.0, 10.0)
    start, stop = (
        default if given is None else float(as_tensor(given, f"time.{name}", real=True))
        for name, given, default in zip(("start", "stop"), (config.time.start, config.time.stop), defaults, strict=True)
    )
    if stop <= start:
        raise InputError(f"time.stop must come after time.start; got {stop:g} and {start:g}.")
    return torch.linspace(start, stop, count(config.time.points, "time.points", 2), dtype=torch.float64)


def starting_value(start: Any, problem: Problem) -> Any:
    if not isinstance(start, str):
        return OmegaConf.to_container(start) if OmegaConf.is_config(start) else start
    if choice(start, "start", ("first", "second", "zeros")) == "first":
        return None
    return (torch.arange(1, problem.shape[-1] + 1) * (start == "second")).expand(problem.shape)


def simulate(config: SimulationSettings, run: Run, model: Network, start: Any = None) -> Solution:
    """Solve with the config's dtype, times, start and solver settings."""
    dtype = getattr(torch, choice(config.dtype, "dtype", ("float64", "float32")))
    work = workloads.matrix_equation((signal.shape for signal in model.problem.signals.values()), config.time.points)
    model = (model.float() if dtype == torch.float32 else model).to(run.device_for(*work))
    y0 = starting_value(config.start if start is None else start, model.problem)
    with run.progress(type(model).__name__) as progress, torch.no_grad():
        return solve_system(model, y0, output_times(config, model.problem), **plain(config.solver), progress=progress)


def distance(sol: Solution, target: Tensor) -> Tensor:
    """‖y − target‖ at each time, (T, *batch); the batch of `target` is the problem's."""
    assert sol.residual is not None
    extra = sol.y.ndim - target.ndim
    gap = sol.y - target.view(len(target), *[1] * extra, *target.shape[1:])
    return frobenius(gap.reshape(*sol.residual.shape, -1, 1))


def settling_time(t: Tensor, gap: Tensor, level: float = SETTLED) -> float:
    """The first output time from which every member's `gap` stays below `level`.

    It is NaN if there is none, and also if the end of the run may be only a dip: it is short, or not clearly longer
    than an earlier dip, or the gap is climbing back to the level.
    """
    times = t.tolist()
    worst = gap.reshape(len(t), -1).amax(1).tolist()
    below = itertools.groupby(range(len(times)), key=lambda row: worst[row] < level)
    stretches = [list(rows) for is_below, rows in below if is_below]
    if not stretches or stretches[-1][-1] < len(times) - 1:
        return math.nan
    *dips, last = stretches
    held = times[-1] - times[last[0]]
    # A stretch from the very start is no dip: the run began on the solution, and was then disturbed.
    longest_dip = max((times[dip[-1] + 1] - times[dip[0]] for dip in dips if dip[0] > 0), default=0.0)
    if held < MIN_SETTLED_SHARE * (times[-1] - times[0]) or held < DIP_MARGIN * longest_dip:
        return math.nan
    at_new_height = worst[-1] >= max(worst[row] for row in last[len(last) // 2 :])
    slope = (worst[-1] - worst[-2]) / (times[-1] - times[-2])
    if at_new_height and worst[-1] + slope * held >= level:
        return math.nan
    return times[last[0]]


def solve(config: SolveSettings, run: Run) -> Metrics:
    if config.problem is None or config.model is None:
        raise InputError("This task needs a model and a problem, such as model=gznn problem=glme1.")
    problem = build(config.problem)
    law = {} if config.activation is None else {"activation": build(config.activation)}
    if config.noise is not None:
        law["noise"] = build(config.noise, shape=build(config.model, problem=problem).error_shape)
    model = build(config.model, problem=problem, **law)
    began = time.perf_counter()
    sol = simulate(config, run, model)
    seconds = time.perf_counter() - began
    run.save("solution", sol)
    assert sol.residual is not None

    direct = problem.solution(sol.t)
    gap = distance(sol, direct)
    figure = sol.plot()
    states, errors = figure.axes
    if direct.shape == sol.y.shape:
        draw_entries(states, sol.t, direct, color="black", linestyle=":", linewidth=0.8)
        states.set_title(f"{states.get_title()}; dotted: direct solution")
    draw_norm(errors, sol.t, gap, "distance to direct solution", color="black")
    errors.legend(fontsize="small")
    run.figure("solution", figure)
    for name, norm in {"residual": sol.residual, "distance": gap, **sol.errors}.items():
        run.curve(f"error/{name}", norm)
    return {
        "residual": float(sol.residual[-1].max()),
        "distance": float(gap[-1].max()),
        "settling_time": settling_time(sol.t, gap),
        "method": sol.stats["method"],
        "evaluations": sol.stats["evaluations"],
        "seconds": seconds,
    }
