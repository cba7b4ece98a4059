"""The default task: one network on one problem."""

import math
import time
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.linalg import frobenius
from torchznn.core.ode.solve import solve as solve_system
from torchznn.core.results.plotting import draw_entries, draw_norm
from torchznn.core.results.solution import Solution
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, choice, count
from torchznn.experiments.runtime.config import build
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.zeroing.base import Network
from torchznn.zeroing.problems.base import Problem
from torchznn.zeroing.problems.equation import Equation

#: A distance to the solution below this counts as settled.
SETTLED = 1e-3


def square_root(S: Any) -> Equation:
    """X² = S(t) for a symmetric positive definite S."""
    signal = as_signal(S, "S")

    def root(t: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(signal(t))
        return vectors * values.sqrt() @ vectors.mH

    return Equation(lambda t, X: X @ X - signal(t).to(X), shape=signal.shape, solution=root)


def output_times(config: DictConfig, problem: Problem) -> Tensor:
    spans = [signal.span for signal in problem.signals.values() if math.isfinite(signal.span[1])]
    defaults = (max(span[0] for span in spans), min(span[1] for span in spans)) if spans else (0.0, 10.0)
    start, stop = (
        default if config.time[name] is None else float(as_tensor(config.time[name], f"time.{name}", real=True))
        for name, default in zip(("start", "stop"), defaults, strict=True)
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


def simulate(config: DictConfig, run: Run, model: Network, start: Any = None) -> Solution:
    """Solve with the config's dtype, times, start and solver settings."""
    dtype = getattr(torch, choice(config.dtype, "dtype", ("float64", "float32")))
    model = (model.float() if dtype == torch.float32 else model).to(run.device)
    y0 = starting_value(config.start if start is None else start, model.problem)
    with run.progress(type(model).__name__) as progress, torch.no_grad():
        return solve_system(model, y0, output_times(config, model.problem), **config.solver, progress=progress)


def distance(sol: Solution, target: Tensor) -> Tensor:
    """‖y − target‖ at each time, (T, *batch); the batch of `target` is the problem's."""
    assert sol.residual is not None
    extra = sol.y.ndim - target.ndim
    gap = sol.y - target.view(len(target), *[1] * extra, *target.shape[1:])
    return frobenius(gap.reshape(*sol.residual.shape, -1, 1))


def settling_time(t: Tensor, gap: Tensor, level: float = SETTLED) -> float:
    """The first output time from which every member's `gap` stays below `level`; NaN if there is none."""
    above = (gap.reshape(len(t), -1).amax(1) >= level).nonzero()
    row = int(above[-1]) + 1 if len(above) else 0
    return float(t[row]) if row < len(t) else math.nan


def solve(config: DictConfig, run: Run) -> Metrics:
    if "problem" not in config or "model" not in config:
        raise InputError("This task needs a model and a problem, such as model=gznn problem=glme1.")
    problem = build(config.problem)
    law = {"activation": build(config.activation)} if "activation" in config else {}
    if "noise" in config:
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
