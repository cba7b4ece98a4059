"""Models and plants whose state is not measured."""

import numpy as np
import pytest
import torch

import torchznn as tz
from tests.control.predictive.plants import Linear, ones, randn, tensor


def cart(gain=1.0, **options):
    return tz.Plant(lambda x, u: torch.cat([x[..., 1:], gain * u], -1), 1, 1, 0.25, states=2, **options)


def matrices(A, B, C, D=None):
    return tz.StateSpace.from_matrices(A, B, C, D, dt=0.25)


SAMPLED_CART = [[1.0, 0.25], [0.0, 1.0]], [[0.03125], [0.25]], [[1.0, 0.0]]
MODELS = {
    "cart": lambda gain: matrices(SAMPLED_CART[0], gain * np.array(SAMPLED_CART[1]), SAMPLED_CART[2]),
    "lags": lambda gain: matrices([[0.8, 0.2], [0.0, 0.7]], [[0.0], [0.3 * gain]], [[1.0, 0.0]]),
    "unstable": lambda gain: matrices([[1.05, 0.2], [0.0, 0.7]], [[0.0], [0.3 * gain]], [[1.0, 0.0]]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_constant_disturbance_and_a_wrong_gain_leave_no_steady_error(name):
    mpc = tz.PredictiveController(MODELS[name](1.0), 15, move_weight=0.1)
    run = tz.closed_loop(MODELS[name](1.2), mpc, [0.0], ones(250, 1), disturbance=[0.3])
    assert run.error[-20:].max() < 1e-4


@pytest.mark.parametrize("options", [{}, {"measure": lambda x: x[..., :1]}], ids=["index", "function"])
@pytest.mark.parametrize("adaptation", [None, 0])
def test_an_unknown_speed_is_found(options, adaptation):
    plant = cart(**options)
    mpc = tz.PredictiveController(plant, 12, bounds=(-1, 1), adaptation=adaptation)
    run = tz.closed_loop(plant, mpc, None, 0 * ones(50, 1), x0=[1.0, 0.5])
    torch.testing.assert_close(run.y, plant.output(plant.run([1.0, 0.5], run.u)))
    assert run.error[-1] < 0.02 and run.converged.all()


@pytest.mark.parametrize("model", [cart, lambda: matrices(*SAMPLED_CART)])
def test_after_a_log_the_plan_is_that_of_the_measured_state(model):
    whole = Linear(*map(tensor, SAMPLED_CART[:2]))
    u = randn(12, 1)
    x = whole.simulate([1.0, 0.5], u)
    mpc = tz.PredictiveController(model(), 10, 1, 0.1)
    mpc.reset(x[:-1, :1], u[:-1])
    expected = tz.PredictiveController(whole, 10, [1, 0], 0.1).step(x[-1], [0.0, 0.0], u[-2])
    torch.testing.assert_close(mpc.step(x[-1, :1], [0.0]).u, expected.u, rtol=0, atol=1e-3)


def test_a_plant_at_rest_on_its_set_point_is_left_there():
    tanks = tz.Plant(
        lambda x, u: torch.cat([x[..., 1:].sqrt() - x[..., :1].sqrt(), u - x[..., 1:].sqrt()], -1), 1, 1, 0.5, states=2
    )
    run = tz.closed_loop(tanks, tz.PredictiveController(tanks, 6), [4.0], 4 * ones(4, 1))
    torch.testing.assert_close(run.u, 2 * ones(3, 1), rtol=0, atol=1e-3)


def test_a_whole_state_may_stand_for_y0_and_a_window_model_may_control_it():
    model = tz.learning.models.stepper.Stepper
    model = type("Cart", (model,), {"advance": lambda _, y, u: 2 * y[..., 1, :] - y[..., 0, :] + u.sum(-2) / 32})
    run = tz.closed_loop(cart(), tz.PredictiveController(model(1, 1, 0.25, 2, 2), 12), [1.0, 0.2], 0 * ones(60, 1))
    assert run.y[0] == 1 and run.error[-1] < 0.01
    with pytest.raises(tz.InputError, match="either as y0"):
        tz.closed_loop(cart(), tz.PredictiveController(cart(), 3), [1.0], ones(3, 1), x0=[1.0, 0.0])


def test_a_model_with_a_feedthrough_of_zero_controls_a_plant_that_holds_its_input():
    plain, seeing = MODELS["lags"](1.0), matrices([[0.8, 0.2], [0.0, 0.7]], [[0.0], [0.3]], [[1.0, 0.0]], [[1e-12]])
    controllers = (
        tz.PredictiveController(plain, 8, 1, 0.1),
        tz.PredictiveController(seeing, 8, 1, 0.1, feedthrough=False),
    )
    expected, found = (tz.closed_loop(plain, mpc, [0.0], ones(10, 1)).u for mpc in controllers)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
