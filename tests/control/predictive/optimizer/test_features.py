"""Random linear plants under random sets of features, against cvxpy and in other units."""

import cvxpy
import numpy as np
import pytest
import torch

import torchznn as tz
from tests.control.predictive.plants import Linear, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate", "ignore:The plan breaks")


def drawn(seed):
    """A plant with three inputs, the last of which may be measured, with a step's arguments and settings."""
    random = np.random.default_rng(seed)
    horizon, lags = random.choice([6, 14, 45]), random.integers(1, 3)
    A, B = random.normal(size=(2, 2 * lags)), random.normal(size=(2, 3 * lags))
    A *= random.uniform(0.4, 0.95) / np.abs(A).sum(1, keepdims=True)
    step = {"y": 0.2 * random.normal(size=2), "u_previous": 0.1 * random.uniform(-1, 1, 3)}
    step["reference"] = 2 * random.normal(size=(horizon, 2))[np.arange(horizon) // 5]
    offers = {
        "bounds": (-random.uniform(0.3, 2, 3), random.uniform(0.3, 2, 3)),
        "rate_bounds": (-random.uniform(0.2, 1, 3), random.uniform(0.2, 1, 3)),
        "output_bounds": (-random.uniform(0.5, 2, 2), random.uniform(0.5, 2, 2)),
        "measured": [2],
        "blocks": [[1, 2, 3, 4], [2, 2], [1] * 5 + [3] * 14][random.integers(3)],
    }
    settings = {name: value for name, value in offers.items() if random.random() < 0.6}
    if "measured" in settings:
        step["measured"] = 0.1 * random.normal(size=(4, 1))
    return A, B, lags, step, settings, random


def exact(A, B, lags, step, settings):
    horizon, free = len(step["reference"]), 2 if "measured" in settings else 3
    Y, U = cvxpy.Variable((lags + horizon, 2)), cvxpy.Variable((lags + horizon, 3))
    y, u, moves = Y[lags:], U[lags:, :free], U[lags:, :free] - U[lags - 1 : -1, :free]
    windows = [Y[i : i + horizon] for i in range(lags)] + [U[1 + i : 1 + i + horizon] for i in range(lags)]
    rules = [Y[:lags] == np.tile(step["y"], (lags, 1)), U[:lags] == np.tile(step["u_previous"], (lags, 1))]
    rules.append(y == cvxpy.hstack(windows) @ np.hstack([A, B]).T)
    if "measured" in settings:
        rules.append(U[lags:, 2] == step["measured"][np.minimum(np.arange(horizon), 3), 0])
    for values, name in ((u, "bounds"), (moves, "rate_bounds"), (y, "output_bounds")):
        if name in settings:
            low, high = (np.tile(end[: values.shape[1]], (horizon, 1)) for end in settings[name])
            rules += [values >= low, values <= high]
    if "blocks" in settings:
        starts = np.cumsum([0, *settings["blocks"][:-1]])
        rules += [moves[k] == 0 for k in range(horizon) if k not in starts]
    total = cvxpy.sum_squares((y - step["reference"]) @ np.diag(settings["output_weight"] ** 0.5))
    total += settings["move_weight"] * cvxpy.sum_squares(moves)
    total += settings["input_weight"] * cvxpy.sum_squares(u - settings["input_reference"])
    problem = cvxpy.Problem(cvxpy.Minimize(total / 2), rules)
    problem.solve("CLARABEL", canon_backend="SCIPY", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return None if U.value is None else U.value[lags:], problem.value


@pytest.mark.parametrize("seed", range(30))
def test_the_plan_is_cvxpys(seed):
    A, B, lags, step, settings, random = drawn(seed)
    settings["output_weight"] = np.array([1.0, random.choice([0.0, 0.3, 5.0])])
    settings |= {"move_weight": 10 ** random.uniform(-2, 0), "input_weight": random.choice([0, 0.1])}
    settings["input_reference"] = 0.2
    expected, least = exact(A, B, lags, step, settings)
    mpc = tz.PredictiveController(Linear(tensor(A), tensor(B), lags, lags), len(step["reference"]), **settings)
    plan = mpc.step(**step)
    if expected is None:
        assert plan.status == "output limit violated" and plan.violation.max() > 0 and not plan.converged
    else:
        assert plan.status == "converged" and plan.violation.max() < 1e-5
        assert plan.cost.item() == pytest.approx(least, rel=1e-4)
        np.testing.assert_allclose(plan.u, expected, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore::torchznn.control.predictive.ControlWarning")
@pytest.mark.parametrize("seed", range(20))
def test_rescaling_any_channel_rescales_the_plans(seed):
    A, B, lags, step, settings, random = drawn(seed)
    noise, plans = 0.01 * random.normal(size=(3, 2)), []
    for y, u in ((np.ones(2), np.ones(3)), (10 ** random.uniform(-5, 5, 2), 10 ** random.uniform(-5, 5, 3))):
        model = Linear(*(tensor(y[:, None] * M / np.tile(unit, lags)) for M, unit in ((A, y), (B, u))), lags, lags)
        units = {"bounds": u, "rate_bounds": u, "output_bounds": y}
        scaled = {name: value * units[name] if name in units else value for name, value in settings.items()}
        mpc = tz.PredictiveController(model, len(step["reference"]), **scaled)
        forecast = step["measured"] * u[2] if "measured" in step else None
        plan = mpc.step(step["y"] * y, step["reference"] * y, step["u_previous"] * u, measured=forecast)
        for error in noise:
            plan = mpc.step(plan.y[0] + tensor(error * y), step["reference"] * y, measured=forecast)
        plans.append((plan.u / tensor(u), plan.y / tensor(y), plan.cost))
    torch.testing.assert_close(*plans, rtol=1e-4, atol=1e-4)
