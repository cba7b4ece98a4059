"""Experiments that compare networks, activations and noise rejection."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.results.base import to_numpy
from torchznn.core.results.plotting import draw_entries, draw_norm, panels, plain
from torchznn.core.tensors import as_tensor, choice, positive
from torchznn.experiments.runtime.catalog import CONFIGS
from torchznn.experiments.runtime.config import build
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.experiments.tasks.zeroing import SimulationSettings, SolveSettings, distance, settling_time, simulate
from torchznn.zeroing.laws.noise import RandomNoise
from torchznn.zeroing.networks import DZNN, GNN, IMRNN, NNN, ZNN
from torchznn.zeroing.problems.matrix_equation import MatrixEquation, Pseudoinverse

# Curves that coincide stay visible with different dashes.
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (3, 3)))


@dataclass(kw_only=True)
class ComparisonSettings(SimulationSettings):
    gain: Any
    models: list[str]
    figures: dict[str, Any]


@dataclass(kw_only=True)
class InverseComparisonSettings(SimulationSettings):
    A: list[Any]
    gain: float
    fastest_rate: float
    imrnn: list[Any]


@dataclass(kw_only=True)
class ActivationSettings(SolveSettings):
    activations: list[str]


@dataclass(kw_only=True)
class NoiseSettings(SolveSettings):
    integral_gain: Any
    double_integral_gain: Any
    disturbances: dict[str, Any]


def _option(group: str, name: str, **arguments: Any) -> Any:
    """The object that an option of a config group describes."""
    choice(name, group, sorted(path.stem for path in (CONFIGS / group).glob("*.yaml")))
    node = OmegaConf.load(CONFIGS / group / f"{name}.yaml")
    return build(OmegaConf.masked_copy(node, [key for key in node if key != "defaults"]), **arguments)  # type: ignore[arg-type, misc]


def limit(problem: MatrixEquation, t: Tensor, y0: Tensor) -> Tensor:
    """A†BC† + Y₀ − A†AY₀CC†: the least-squares solution that keeps the start's part in the null spaces."""
    c = problem.coefficients(t, y0.dtype, 0)
    return problem.direct(c) + y0 - c.pinv("A") @ c["A"] @ y0 @ c["C"] @ c.pinv("C")


def compare_networks(config: ComparisonSettings, run: Run) -> Metrics:
    metrics: Metrics = {}
    for title, setup in config.figures.items():
        columns = len(setup.examples)
        figure, axes = panels(4, columns, figsize=(4.6 * columns, 11.5))
        for column, example in enumerate(setup.examples):
            errors, gaps, states, residuals = axes[column::columns]
            problem, worst, target = _option("problem", example), 0.0, None
            for index, name in enumerate(config.models):
                # TZNN applies to the first example alone.
                if name == "tznn" and example != "glme1":
                    continue
                model = _option("model", name, problem=problem, gain=config.gain)
                sol = simulate(config, run, model, setup.start)
                target = limit(problem, sol.t, sol.y[0])
                gap = distance(sol, problem.solution(sol.t) if isinstance(model, DZNN) else target)
                style: dict[str, Any] = {"color": f"C{index}", "linestyle": _DASHES[index % len(_DASHES)]}
                draw_norm(errors, sol.t, sol.errors["E"], name.upper(), **style)
                draw_norm(gaps, sol.t, gap, **style)
                draw_entries(states, sol.t, sol.y.flatten(1)[:, :4], **style)
                draw_norm(residuals, sol.t, problem.residual(sol.t, sol.y), **style)
                run.save(f"{example}_{setup.start}_{name}", sol)
                run.curve(f"error/{example}_{setup.start}_{name}", gap)
                worst = max(worst, float(gap[-1]))
            if target is None:
                raise InputError(f"None of the models {list(config.models)} applies to {example}.")
            shown = to_numpy(torch.cat([target, problem.solution(sol.t)]).flatten(1)[:, :4])
            margin = 0.3 * np.ptp(shown) + 0.01
            states.set(ylim=(shown.min() - margin, shown.max() + margin), title="First four entries of Y")
            errors.set(title=f"{example}, {setup.start} start: each model's own error")
            errors.legend(fontsize="small", ncols=2)
            gaps.set(title="Distance to the model's limit")
            residuals.set(title="Residual ‖Aᵀ(AYC − B)Cᵀ‖", xlabel="t")
            metrics[f"{example}_{setup.start}_distance"] = worst
        run.figure(title, figure)
    return {**metrics, "worst_distance": max(map(float, metrics.values()))}


def _decay_rate(t: Tensor, gap: Tensor) -> float:
    """The slope of −log(gap) over the last third of the stretch that is above rounding error."""
    last = max(int((gap > 1e-11 * gap[0]).sum()) - 1, 1)
    first = 2 * last // 3
    return float((gap[first] / gap[last]).log() / (t[last] - t[first]))


def compare_inverse_networks(config: InverseComparisonSettings, run: Run) -> Metrics:
    A = as_tensor(OmegaConf.to_container(config.A), "A")
    problem = Pseudoinverse(A)
    eigenvalues = torch.linalg.svdvals(A) ** 2
    # Each network with its decay rates at gain 1.
    networks: dict[str, tuple[Any, dict[str, Any], Tensor]] = {
        "GNN": (GNN, {}, eigenvalues),
        "ZNN": (ZNN, {}, torch.ones_like(eigenvalues)),
        "NNN": (NNN, {}, eigenvalues**2 + 1),
    }
    for regularization, power in config.imrnn:
        options = {"regularization": regularization, "power": power}
        networks[f"IMRNN ({regularization}, {power})"] = IMRNN, options, (eigenvalues**2 + regularization) ** power
    metrics: Metrics = {}
    figure, (equal_gain, equal_rate) = panels(1, 2, sharey=True)
    for index, (label, (kind, options, rates)) in enumerate(networks.items()):
        key = "_".join(label.lower().translate(str.maketrans("(,)", "   ")).split())
        levelled = positive(config.fastest_rate, "fastest_rate") / float(rates.max())
        for axes, gain, suffix in ((equal_gain, config.gain, ""), (equal_rate, levelled, "_levelled")):
            sol = simulate(config, run, kind(problem, gain, **options))
            gap = distance(sol, problem.solution(sol.t))
            draw_norm(axes, sol.t, gap, label, linestyle=_DASHES[index % len(_DASHES)])
            run.save(key + suffix, sol)
            run.curve(f"error/{key}{suffix}", gap)
            metrics[f"{key}_rate{suffix}"] = _decay_rate(sol.t, gap)
    equal_gain.set(title=f"At equal gain, {config.gain:g}", xlabel="t", ylabel="‖X − A†‖")
    equal_rate.set(title=f"At equal fastest rate, {config.fastest_rate:g}", xlabel="t")
    equal_rate.legend(fontsize="small")
    run.figure("comparison", figure)
    return metrics


def compare_activations(config: ActivationSettings, run: Run) -> Metrics:
    problem, metrics = build(config.problem), {}
    figure, (asymptotic, finite) = panels(1, 2, sharey=True)
    for index, name in enumerate(config.activations):
        activation = _option("activation", name)
        sol = simulate(config, run, build(config.model, problem=problem, activation=activation))
        error = sol.errors["E"]
        # The norm bounds every entry, so its settling time bounds theirs.
        bound = activation.settling_time(error[0], config.model.gain).max()
        axes = finite if bound.isfinite() else asymptotic
        draw_norm(axes, sol.t, error, name.replace("_", " "), color=f"C{index}")
        if bound < sol.t[-1]:
            axes.axvline(float(bound), color=f"C{index}", linestyle=":", linewidth=1)
        run.save(name, sol)
        run.curve(f"error/{name}", error)
        metrics[f"{name}_settling_time"] = settling_time(sol.t, error, 1e-6)
    asymptotic.set(title="Asymptotic laws", xlabel="t", ylabel="‖E‖", ylim=(1e-12, 5 * float(error.max())))
    finite.set(title="Finite-time laws; dotted: bounds", xlabel="t")
    for axes in (asymptotic, finite):
        if axes.lines:
            axes.legend(fontsize="small")
    run.figure("activations", figure)
    return dict(metrics)


def reject_noise(config: NoiseSettings, run: Run) -> Metrics:
    problem = build(config.problem)
    shape = build(config.model, problem=problem).error_shape
    single = {"integral_gain": config.integral_gain}
    laws = {
        "plain": {},
        "integral": single,
        "double_integral": {**single, "double_integral_gain": config.double_integral_gain},
    }
    metrics: Metrics = {}
    figure, panes = panels(1, len(config.disturbances), sharey=True)
    for axes, (kind, value) in zip(panes, config.disturbances.items(), strict=True):
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        noise = RandomNoise(shape, **value) if isinstance(value, dict) else value
        for name, law in laws.items():
            sol = simulate(config, run, build(config.model, problem=problem, noise=noise, **law))
            error = sol.errors["E"]
            draw_norm(axes, sol.t, error, name.replace("_", " "))
            run.save(f"{kind}_{name}", sol)
            run.curve(f"error/{kind}_{name}", error)
            metrics[f"{kind}_{name}"] = float(error[-len(error) // 5 :].square().mean().sqrt())
        axes.set(title=f"{plain(kind).capitalize()} disturbance", xlabel="t")
    panes[0].set(ylabel="‖E‖")
    panes[0].legend(fontsize="small")
    run.figure("noise", figure)
    return metrics
