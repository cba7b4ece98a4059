import numpy as np
import pytest
import scipy.signal
import torch
from torch import nn

import torchznn as tz
from torchznn.learning.models import estimation, kalman, least_squares
from torchznn.learning.models.stepper import Stepper, autograd_jacobians

A, B, C = [[0.9, 0.2], [-0.1, 0.8]], [[0.0, 0.3], [1.0, 0.0]], [[1.0, 0.5]]


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def shaken(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        if isinstance(model, tz.StateSpace):
            model.input_units.uniform_(0.5, 2)
            model.output_units.uniform_(0.5, 2)
    return model.requires_grad_(False)


def tanks(x, u):
    return torch.stack([0.5 * u[..., 0] - 0.4 * x[..., 0].sqrt(), 0.4 * x[..., 0].sqrt() - 0.3 * x[..., 1].sqrt()], -1)


def two_tanks(**options):
    return tz.Plant(tanks, 1, 1, 1.0, **{"states": 2, "measure": [1], **options})


MODELS = {
    "state space": lambda: shaken(tz.StateSpace(2, 2, 0.5, 3, states=3, delay=[0, 2], limits=(-1, 9))),
    "feedthrough": lambda: shaken(tz.StateSpace(1, 1, 0.5, 0, feedthrough=True)),
    "no inputs": lambda: shaken(tz.StateSpace(1, 0, 0.5, 2, states=2)),
    "etuni": lambda: shaken(tz.ETUNI(2, 2, 0.3, 3, lags=2, delay=[1, 0], feedthrough=True, limits=(-1, 1))),
    "pcnn": lambda: shaken(tz.PCNN(2, 1, 0.3, 3, order=2, network="rbf", angles=[0])),
    "own": lambda: shaken(tz.RKNN(1, 1, 0.3, network=nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 1)))),
    "plant": lambda: two_tanks(measure=lambda x: x.sum(-1, keepdim=True).log()),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def test_the_jacobians_of_a_step_match_autograd(model):
    x, u = 1 + random(4, model.state_size).abs() / 3, random(4, model.inputs).abs()
    following, by_state, by_input = autograd_jacobians(model.step, model.state_size, x, u)
    expected = following, by_state.movedim(0, -2), by_input.movedim(0, -2)
    torch.testing.assert_close(model.step_jacobians(x, u), expected)
    y, slopes = autograd_jacobians(model.readout, model.outputs, x)
    torch.testing.assert_close(model.output_jacobian(x), (y, slopes.movedim(0, -2)))


def test_a_free_run_is_the_plain_loop_over_steps(model):
    x, u = 1 + random(3, model.state_size).abs() / 3, 1 + random(12, 3, model.inputs).abs()
    states = Stepper.trajectory(model, x, u)
    torch.testing.assert_close(model.free_run(x, u), (model.output(states[1:]), states[-1]))


def test_casadi_takes_the_same_step(model):
    pytest.importorskip("casadi")
    x, u = 1 + random(model.state_size).abs() / 3, random(model.inputs).abs()
    following, y = (torch.from_numpy(value.full()[:, 0]) for value in model.to_casadi()(x.numpy(), u.numpy()))
    torch.testing.assert_close((following, y), (model.step(x, u), model.output(model.step(x, u))), rtol=0, atol=1e-4)


def test_casadi_names_what_it_cannot_translate():
    pytest.importorskip("casadi")
    with pytest.raises(tz.InputError, match="lgamma"):
        tz.Plant(lambda y, u: u - y.lgamma(), 1, 1, 0.1).to_casadi()
    with pytest.raises(tz.InputError, match="torch.where"):
        tz.Plant(lambda y, u: u if y.sum() > 0 else -u, 1, 1, 0.1).to_casadi()


@pytest.mark.parametrize("D", [[[0.0, 0.0]], [[0.5, -1.0]]])
def test_a_linear_model_equals_scipy(D):
    model, u = tz.StateSpace.from_matrices(A, B, C, D, dt=0.1), random(60, 2)
    y = scipy.signal.dlsim((A, B, C, D, 0.1), u, x0=[1.0, -2.0])[1]
    np.testing.assert_allclose(model.simulate(y[:6], u), y, atol=1e-5)
    system = model.linearized([0.3, 0.1])
    np.testing.assert_allclose(
        scipy.signal.dlsim(system, u)[1], scipy.signal.dlsim((A, B, C, D, 0.1), u)[1], atol=1e-12
    )
    response = model.step_response([0.3, 0.1], size=2.0)
    expected = np.stack(scipy.signal.dstep((A, B, C, D, 0.1), n=len(response.t))[1], -1)
    np.testing.assert_allclose(response.y, 2 * expected, atol=1e-9)
    gain = np.array(C) @ np.linalg.solve(np.eye(2) - A, B) + D
    np.testing.assert_allclose(response.gain, gain, rtol=0.02)
    assert response.plot().axes and response.to_pandas().shape == (len(response.t), 2)


def test_python_control_takes_a_linearization():
    control = pytest.importorskip("control")
    system = control.ss(*two_tanks().linearized([1.2]))
    assert system.dt == 1.0 and control.dcgain(system) == pytest.approx(2 * 1.2 * (0.5 / 0.3) ** 2, rel=1e-5)


def test_a_dead_time_delays_the_response():
    prompt, late = (shaken(tz.StateSpace(1, 1, delay=delay)) for delay in (0, 3))
    late.load_state_dict({name: x for name, x in prompt.state_dict().items() if "statistics" not in name}, strict=False)
    first, second = (model.step_response([0.5], size=1.0, steps=20).y for model in (prompt, late))
    torch.testing.assert_close(second[3:], first[:-3])


def test_an_unmeasured_level_is_found_from_the_other():
    plant, u = two_tanks(), 1 + random(40, 1).abs()
    states = plant.run([3.0, 1.0], u[:-1])
    y = plant.output(states)
    torch.testing.assert_close(plant.estimate(y[:10], u[:10]), states[9], rtol=1e-4, atol=0)
    torch.testing.assert_close(plant.simulate(y[:10], u), y, rtol=1e-4, atol=0)
    with pytest.raises(tz.InputError, match=r"run\(x0, u\)"):
        plant.simulate(y[:1], u)
    with pytest.raises(tz.InputError, match="hidden states"):
        plant(y[:1], u[:1])


def test_rest_and_equilibrium():
    u, rest = torch.tensor([1.2]).double(), torch.tensor([1.5**2, 2.0**2]).double()
    torch.testing.assert_close(two_tanks().equilibrium(u), rest, rtol=1e-6, atol=0)
    torch.testing.assert_close(two_tanks().rest_state(rest[1:], u), rest, rtol=1e-4, atol=0)
    unstable = tz.Plant(lambda y, u: y - u, 1, 1, 0.5)
    assert unstable.equilibrium(u).item() == pytest.approx(1.2)
    with pytest.raises(tz.SolverError, match="integrate"):
        tz.Plant(lambda y, u: u + 0 * y, 1, 1, 0.5).linearized([1.0])


def test_the_gradient_passes_through_a_state_at_rest():
    y, u = (torch.tensor([value]).double().requires_grad_() for value in (3.8, 1.2))
    slopes = torch.autograd.grad(two_tanks(x0=[2.0, 4.0]).rest_state(y, u)[0], (y, u))
    for slope, (dy, du) in zip(slopes, [(1e-3, 0), (0, 1e-3)], strict=True):
        with torch.no_grad():
            ends = [two_tanks(x0=[2.0, 4.0]).rest_state(y + sign * dy, u + sign * du)[0] for sign in (1, -1)]
        assert slope.item() == pytest.approx(float(ends[0] - ends[1]) / 2e-3, rel=0.02)


def test_the_gradient_passes_through_an_estimated_state(monkeypatch):
    monkeypatch.setattr(estimation, "_TOLERANCE", 0.0)
    monkeypatch.setattr(least_squares, "_RELATIVE_TOLERANCE", 1e-14)
    model, u = shaken(tz.StateSpace(1, 1, 1.0, 2, states=2)), random(12, 1)
    y = model.output(model.run(random(3), u[:-1]))[:8]
    change, tracked = random(8, 1), y.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model.simulate(tracked, u)[-1].sum(), tracked)
    ends = [model.simulate(y + size * change, u)[-1].item() for size in (1e-4, -1e-4)]
    assert (slope * change).sum().item() == pytest.approx((ends[0] - ends[1]) / 2e-4, rel=0.01)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(model.simulate(tracked, u)[-1].sum(), tracked, create_graph=True)


def test_a_kalman_update_skips_a_missing_sensor():
    x, P, H, R = random(3), torch.eye(3).double() + 0.2, random(2, 3), torch.eye(2).double() / 10
    found = kalman.correct(x, P, torch.tensor([1.0, torch.nan]).double(), H @ x, H, R)
    gain = P @ H[0] / (H[0] @ P @ H[0] + 0.1)
    torch.testing.assert_close(found, (x + gain * (1 - H[0] @ x), P - gain[:, None] * (H[0] @ P)))


@pytest.mark.parametrize("name", ["state space", "etuni"])
def test_onnx_takes_the_same_step(name):
    pytest.importorskip("onnxscript")
    runtime, program = pytest.importorskip("onnxruntime"), MODELS[name]().float().export()
    arguments = [torch.rand(5, *example.shape[1:]) for example in program.example_inputs[0]]
    torch.onnx.export(program, f="step.onnx")
    session = runtime.InferenceSession("step.onnx")
    found = session.run(None, {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), arguments, strict=True)})
    expected = program.module()(*arguments)
    np.testing.assert_allclose(found[-1], expected[-1] if name == "state space" else expected, atol=1e-5)


def test_a_state_space_model_saves_and_exports():
    model = MODELS["state space"]()
    model.save("model.pt")
    x, u = random(5, model.state_size), random(5, 2)
    following = model.step(x, u)
    assert torch.equal(tz.load("model.pt").step(x, u), following)
    torch.testing.assert_close(model.export().module()(x, u), (following, model.output(following)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tz.StateSpace(1, states=0), "states must be"),
        (lambda: tz.StateSpace(1, 1, delay=5000), "at most 1000"),
        (lambda: tz.StateSpace.from_matrices(A, B, [[1.0]]), "shapes"),
        (lambda: two_tanks(measure=[2]), "one of the 2 states"),
        (lambda: two_tanks(x0=[1.0]), "each of the 2 states"),
        (lambda: two_tanks(measure=lambda x: x[..., 0]).output(random(3, 2)), "measure must map"),
        (lambda: two_tanks().run([1.0], [[1.0]]), "2 entries"),
        (lambda: two_tanks().step_response([1.0, 2.0]), "u0 must have 1"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(tz.InputError, match=message):
        build()
