"""Laws of one's own and the ready-made ones, against SciPy on the law alone."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchznn as tz
from torchznn.zeroing.laws import ActivatedIntegral, Custom, Harmonic, PrescribedTime

F64 = torch.float64
PROBLEM = tz.Inverse([["2 + sin(t)", "cos(t)"], ["-cos(t)", "2 + sin(t)"]])
START = torch.tensor([[1.0, -1], [0.5, 1]], dtype=F64)
T = torch.linspace(0, 1.5, 7, dtype=F64)
ROOT, SIGMOID = tz.activations.SignBiPower(0.5), tz.activations.BipolarSigmoid(2.0)
MIX = np.array([[3.0, 1], [-1, 2]])


def root(e):
    return (np.sign(e) * np.abs(e) ** 0.5 + np.sign(e) * e**2) / 2


def by_scipy(law, states, noise, start=START):
    """The errors (T, 2, 2) that a law in NumPy gives."""
    first = np.zeros((1 + states, 2, 2))
    first[0] = PROBLEM.A(0.0) @ start - torch.eye(2)

    def field(t, y):
        rates = np.array(law(t, *y.reshape(first.shape)))
        return (rates + (np.arange(1 + states) == 0)[:, None, None] * noise(t)).ravel()

    found = solve_ivp(field, (0, 1.5), first.ravel(), "LSODA", T.numpy(), rtol=1e-10, atol=1e-10)
    return torch.from_numpy(found.y.T.reshape(-1, *first.shape)[:, 0])


def errors(sol):
    return PROBLEM.A(sol.t).view(len(sol.t), *[1] * (sol.y.ndim - 3), 2, 2) @ sol.y - torch.eye(2)


LAWS = {
    "proportional and integral": (
        Custom(lambda t, E, z: (-5 * E - (4 + t) * z, E), states=1),
        lambda t, E, z: (-5 * E - (4 + t) * z, E),
    ),
    "no states": (Custom(lambda t, E: -3 * E - E**3), lambda t, E: [-3 * E - E**3]),
    "ball": (
        Custom(lambda t, E: -4 * E * (1 / E.norm()).clamp(max=1)),
        lambda t, E: [-4 * E * min(1, 1 / np.linalg.norm(E))],
    ),
    "matrix gain": (Custom(lambda t, E: -torch.tensor(MIX.tolist()) @ E), lambda t, E: [-MIX @ E]),
    "math": (Custom(lambda t, E: -(2 + math.sin(t)) * E), lambda t, E: [-(2 + math.sin(t)) * E]),
    "branches": (
        Custom(lambda t, E: -4 * E / E.norm() if E.norm() > 1 else -4 * E),
        lambda t, E: [-4 * E * min(1, 1 / np.linalg.norm(E))],
    ),
    "activated integral": (
        ActivatedIntegral(3.0, 4.0, SIGMOID, tz.activations.Linear()),
        lambda t, E, z: (-3 * np.tanh(E) - 4 * (E + 3 * z), np.tanh(E)),
    ),
    "harmonic": (
        Harmonic(6.0, [2.0, 0.0], [5.0, 7.0]),
        lambda t, E, z, w, u, v: (-6 * E - 5 * z - 7 * u, E - 4 * w, z, E, u),
    ),
}


@pytest.mark.parametrize("method", ["auto", "dopri5"])
@pytest.mark.parametrize("name", LAWS)
def test_a_law_agrees_with_scipy(name, method):
    law, reference = LAWS[name]
    starts = torch.stack([START, -0.1 * START])
    sol = tz.solve(tz.ZNN(PROBLEM, law=law, noise="sin(2*t)"), starts, T, method=method)
    for member, start in enumerate(starts):
        expected = by_scipy(reference, law.order, lambda t: math.sin(2 * t), start)
        assert (errors(sol)[:, member] - expected).abs().max() < 2e-6


@pytest.mark.parametrize("F", [ROOT, lambda e: (e.sign() * e.abs() ** 0.5 + e * e.abs()) / 2])
def test_a_finite_time_law_with_a_state(F):
    law = Custom(lambda t, E, z: (-5 * F(E) - 5 * F(E + 5 * z), F(E)), states=1)
    sol = tz.solve(tz.ZNN(PROBLEM, law=law, noise=1.0), START, [0.0, 0.25, 4.0])
    first = (PROBLEM.A(0.0) @ START - torch.eye(2)).flatten()

    def field(t, y):
        return np.r_[-5 * root(y[:4]) - 5 * root(y[:4] + 5 * y[4:]) + 1, root(y[:4])]

    expected = solve_ivp(field, (0, 0.25), np.r_[first, np.zeros(4)], rtol=1e-10, atol=1e-10).y[:4, -1]
    assert np.abs(errors(sol)[1].flatten().numpy() - expected).max() < 1e-5
    assert sol.residual[-1] < 1e-7


@pytest.mark.parametrize(
    ("name", "elementwise", "affine"),
    [
        ("proportional and integral", True, True),
        ("no states", True, False),
        ("ball", False, False),
        ("math", False, False),
        ("branches", False, False),
        ("activated integral", True, False),
        ("harmonic", True, True),
    ],
)
def test_a_law_knows_its_structure(name, elementwise, affine):
    law = tz.ZNN(PROBLEM, law=LAWS[name][0]).law
    assert (law.elementwise, law.affine) == (elementwise, affine)


def test_a_law_without_states_or_time_reaches_exactly_zero():
    sol = tz.solve(tz.ZNN(PROBLEM, law=Custom(lambda t, E: -4 * E.sign() * E.abs().sqrt())), START, T)
    first = errors(sol)[0]
    expected = first.sign() * (first.abs().sqrt() - 2 * T[:, None, None]).clamp(min=0) ** 2
    assert (errors(sol) - expected).abs().max() < 1e-9
    assert sol.residual[-1] < 1e-14


WIDE = tz.MatrixEquation([["cos(t)", "sin(t)", 1], [0, "2 + sin(t)", "cos(t)"]], ["sin(t)", 1])


@pytest.mark.parametrize(
    ("network", "problem"),
    [
        *[(network, WIDE) for network in (tz.GNN, tz.GZNN, tz.DZNN, tz.NZNNV3)],
        (tz.IMRNN, tz.Pseudoinverse([[1.0], ["sin(t)"]])),
        (tz.ZNN, tz.Equation(lambda t, x: x**3 + x - t, (2,))),
        (tz.ZNN, tz.MatrixEquation([["2 + exp(i*t)"]], [["t"]])),
        (tz.ZNN, tz.QuadraticProgram(np.eye(2), ["sin(t)", 1], C=[[1, 1]], d=[-1])),
    ],
)
@pytest.mark.parametrize("coupled", [False, True])
def test_every_network_takes_a_law(network, problem, coupled):
    law = Custom(lambda t, E, z: (-3 * E - 2 * z + (0 * E.sum() if coupled else 0), E), ["integral"], gain=3.0)
    ours, standard = (
        tz.solve(network(problem, noise=0.3, **arguments), None, T[:3])
        for arguments in ({"law": law}, {"gain": 3.0, "integral_gain": 2.0})
    )
    assert (ours.y - standard.y).abs().max() < 1e-6
    assert ours.states.keys() == standard.states.keys()


def test_a_law_that_turns_nonlinear_later():
    def law(t, E):
        return -E if t < 0.5 else -E - E**3

    sol = tz.solve(tz.ZNN(PROBLEM, law=Custom(law)), START, T)
    assert (errors(sol) - by_scipy(lambda t, E: [law(t, E)], 0, lambda t: 0)).abs().max() < 1e-6


def test_a_module_in_float32_is_a_law_that_learns():
    class Mixing(torch.nn.Linear):
        def forward(self, t, E):
            return -3 * E + super().forward(E).tanh()

    module = Mixing(2, 2, bias=False)
    weight = module.weight.detach().double().numpy()
    sol = tz.solve(tz.ZNN(PROBLEM, law=Custom(module)), START, T)
    assert (errors(sol) - by_scipy(lambda t, E: [-3 * E + np.tanh(E @ weight.T)], 0, lambda t: 0)).abs().max() < 1e-6
    assert torch.autograd.grad(sol.residual.sum(), module.weight)[0].abs().min() > 0


def test_a_vector_error_reaches_the_law_as_a_vector():
    law = Custom(lambda t, E: -torch.from_numpy(MIX) @ E / (1 + E @ E))
    sol = tz.solve(tz.ZNN(tz.MatrixEquation(np.eye(2), [0, 0]), law=law), [1.0, 2.0], [0.0, 1.0])
    expected = solve_ivp(lambda t, e: -MIX @ e / (1 + e @ e), (0, 1), [1.0, 2.0], rtol=1e-10, atol=1e-10).y[:, -1]
    assert np.abs(sol.y[-1].numpy() - expected).max() < 1e-7


@pytest.mark.parametrize("method", ["auto", "dopri5"])
def test_the_prescribed_time_holds(method):
    powers = torch.tensor([1.0, 2.0, 3.5], dtype=F64)
    sol = tz.solve(tz.ZNN(PROBLEM, law=PrescribedTime(1.0, powers)), START, T, method=method)
    assert (sol.residual - sol.residual[0] * (1 - T[:, None]).clamp(min=0) ** powers).abs().max() < 1e-6
    noisy = tz.solve(tz.ZNN(PROBLEM, law=PrescribedTime(1.0, gain=20.0), noise=1.0), START, T, method=method)
    assert noisy.residual[4] < 1e-6
    assert noisy.residual[-1] == pytest.approx(2 / 20, rel=1e-3)


BUILDERS = {
    "custom": lambda k: Custom(lambda t, E, z, k: (-k * E.tanh() - z, E), 1, {"k": k}),
    "coupled": lambda k: Custom(lambda t, E, k: -k * E / (1 + E.norm()), parameters={"k": k}),
    "stateless": lambda k: Custom(lambda t, E, k: -k * E.tanh(), parameters={"k": k}),
    "activated integral": lambda k: ActivatedIntegral(k, 2.0, SIGMOID),
    "harmonic": lambda k: Harmonic(3.0, [k], 4.0),
    "prescribed time": lambda k: PrescribedTime(2.0, k),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_parameters_take_batches_and_gradients(name):
    def cost(k):
        return tz.solve(tz.ZNN(PROBLEM, law=BUILDERS[name](k)), START, T[:3]).residual.sum(0)

    k = torch.nn.Parameter(torch.tensor(2.0, dtype=F64))
    assert list(tz.ZNN(PROBLEM, law=BUILDERS[name](k)).parameters()) == [k]
    low, high = cost(torch.tensor([1.999, 2.001], dtype=F64))
    assert torch.autograd.grad(cost(k), k)[0].item() == pytest.approx((high - low).item() / 0.002, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        tz.activations.SignBiPower,
        tz.activations.PredefinedTime,
        tz.activations.HyperbolicSine,
        lambda x: tz.activations.PowerSigmoid(3, x),
        lambda x: tz.activations.Tunable(k1=x),
        lambda x: tz.activations.FixedTime(p=x),
    ],
)
def test_an_activation_learns(build):
    def cost(x):
        return tz.solve(tz.ZNN(PROBLEM, 1.0, build(x)), START, T[:3]).residual.sum()

    x = torch.nn.Parameter(torch.tensor(0.5, dtype=F64))
    assert torch.autograd.grad(cost(x), x)[0].item() == pytest.approx(float(cost(0.5001) - cost(0.4999)) / 2e-4, 1e-4)


def test_an_activation_that_has_learnt_its_way_out_of_range_is_refused():
    model = tz.ZNN(PROBLEM, 1.0, tz.activations.SignPower(torch.nn.Parameter(torch.tensor(0.5))))
    model.law.activation.r.data.fill_(1.2)
    with pytest.raises(tz.InputError, match="between 0 and 1"):
        tz.solve(model, START, T)


def test_learnable_numbers_print():
    half = torch.nn.Parameter(torch.tensor(0.5))
    assert "gain=0.5" in repr(tz.Law(half))
    assert "r=0.5" in repr(ActivatedIntegral(half, activation=tz.activations.SignPower(half)))


@pytest.mark.parametrize("frequencies", [[2.0], [0.0], [0.0, 2.0], [2.0, 5.0]])
def test_the_default_weights_remove_the_noise_quickly(frequencies):
    noise = " + ".join(f"cos({omega}*t)" for omega in frequencies)
    model = tz.ZNN(PROBLEM, law=Harmonic(10.0, frequencies), noise=noise)
    assert tz.solve(model, START, [0.0, 14.0]).residual[-1] < 1e-4


def test_networks_share_a_law_but_not_their_noise():
    law = Harmonic(5.0, [2.0])
    noisy, clean = tz.ZNN(PROBLEM, law=law, noise=1.0), copy.deepcopy(tz.ZNN(PROBLEM, law=law))
    assert law.noise is None
    assert tz.solve(noisy, START, [0.0, 9.0]).residual[-1] > 0.1 > tz.solve(clean, START, [0.0, 9.0]).residual[-1]


@pytest.mark.parametrize("zero", [0.0, "0", np.zeros((2, 2))])
def test_zero_noise_is_no_noise(zero):
    assert (
        tz.solve(tz.ZNN(PROBLEM, 10.0, tz.activations.PowerSigmoid(), noise=zero), START, [0, 5]).residual[-1] < 1e-14
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"law": Custom(lambda t, E, z: -E, states=1)}, r"returns 1 rate\(s\).*must return 2: \(E', z'\)"),
        (lambda: {"law": Custom(lambda t, E: (-E, E))}, r"returns 2 rate\(s\).*states=0"),
        (lambda: {"law": Custom(lambda t, E, z: (-E, E.sum(0)), 1)}, r"z' has shape \(2,\), but E has shape \(2, 2\)"),
        (lambda: {"law": Custom(lambda E: -E)}, r"called as function\(t, E\)"),
        (lambda: {"law": Custom(lambda t, E, z: (-E, E))}, r"called as function\(t, E\)"),
        (lambda: {"law": Custom(lambda t, E: -(E**0.5))}, "both signs"),
        (lambda: {"law": Custom(lambda t, E: -E + torch.randn_like(E))}, "RandomNoise"),
        (lambda: {"law": Custom(lambda t, E: None)}, "must be a number"),
        (lambda: {"law": Custom(lambda t, E: -E, states=["Y"])}, "distinct names"),
        (lambda: {"law": Custom(lambda t, E: -E.norm())}, r"E' has shape \(\), but E has shape \(2, 2\)"),
        (lambda: {"law": lambda t, E: -E}, "tz.laws.Custom"),
        (lambda: {"law": Harmonic(), "gain": 3.0}, "gain would have no effect"),
        (lambda: {"law": Harmonic(frequencies=[])}, "empty"),
        (lambda: {"law": Harmonic(frequencies=[1, 2], weights=[1, 2, 3])}, "3 weights"),
        (lambda: {"law": ActivatedIntegral(integral_gain=-1)}, "integral_gain must be positive"),
        (lambda: {"law": PrescribedTime(0)}, "time must be a positive"),
        (lambda: {"noise": lambda t: 0.1 * torch.randn(2, 2)}, "RandomNoise"),
        (lambda: {"noise": lambda t: np.random.rand() * (float(t) > 2)}, "RandomNoise"),
    ],
)
def test_a_bad_law_is_told_why(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        tz.ZNN(PROBLEM, **arguments())


def test_a_gain_with_a_pole_at_a_breakpoint():
    sol = tz.solve(tz.ZNN(PROBLEM, lambda t: torch.where(t < 1, 2 / (1 - t), 2.0)), START, T, breakpoints=[1.0])
    assert (sol.residual - sol.residual[0] * (1 - T).clamp(min=0) ** 2).abs().max() < 1e-6


def test_a_finite_time_activation_in_ones_own_field():
    def field(t, z):
        return torch.stack([t.cos(), t.cos() - 2 * tz.activations.SignPower(0.5)(z[1] - z[0])])

    y = tz.solve(field, [5.0, 6.0], [0.0, 0.5, 5.0], max_steps=2000).y
    assert (y[:, 1] - y[:, 0] - torch.tensor([1, 0.25, 0])).abs().max() < 1e-6


@pytest.mark.parametrize("clock", [0, 1])
@pytest.mark.parametrize("extreme", [torch.max, torch.min])
def test_the_largest_entry_is_that_of_one_member_at_one_time(extreme, clock):
    def law(t, E):
        return -E * (1 + t if clock else 1) * (1 + extreme(E.abs()))

    starts = torch.stack([START, 5 * START])
    sol = tz.solve(tz.ZNN(PROBLEM, law=Custom(law)), starts, T[:2])
    first = (PROBLEM.A(0.0) @ START - torch.eye(2)).flatten()
    expected = solve_ivp(lambda t, e: law(t, torch.tensor(e)).numpy(), T[:2], first, rtol=1e-10, atol=1e-12).y[:, -1]
    assert sol.residual[-1, 0].item() == pytest.approx(np.linalg.norm(expected), rel=1e-6)
