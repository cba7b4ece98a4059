"""`solve` against torchdiffeq's silent failures, and the stiff method against SciPy."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp

import torchznn as tz
from torchznn.core.ode.adapter import method_names

T = torch.linspace(0, 2, 11, dtype=torch.float64)


class Tracking(tz.System):
    """y' = −rate·(y − sin t) + cos t, whose solution from 1 is sin t + exp(−rate·t)."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self.times = rate, []

    def forward(self, t, y):
        self.times.append(float(t))
        return -self.rate * (y - t.sin()) + t.cos()


def error(sol, rate):
    return (sol.y[..., 0] - sol.t.sin() - torch.exp(-rate * sol.t)).abs().max()


@pytest.mark.parametrize("method", method_names())
def test_every_method_meets_its_tolerance_without_leaving_the_times(method):
    system = Tracking(1.0)
    assert error(tz.solve(system, [1.0], T, method=method, rtol=1e-4 if method != "euler" else 1e-3), 1) < 2e-3
    assert 0 <= min(system.times) <= max(system.times) <= 2


@pytest.mark.parametrize("method", ["dopri5", "dopri8", "radau", "rk4"])
def test_outputs_between_steps_are_as_accurate_as_the_steps(method):
    assert error(tz.solve(Tracking(3.0), [1.0], torch.linspace(0, 2, 77).double(), method=method), 3) < 1e-7


def test_our_dopri5_takes_torchdiffeqs_steps():
    ours, theirs = Tracking(30.0), Tracking(30.0)
    sol = tz.solve(ours, [1.0], T, method="dopri5", rtol=1e-9, atol=1e-11)
    expected = torchdiffeq.odeint(theirs, torch.ones(1).double(), T, rtol=1e-9, atol=1e-11)
    # The steps begin with the last call at t = 0; those before it are the survey.
    first = len(ours.times) - 1 - ours.times[::-1].index(0.0)
    assert ours.times[first : first + 300] == pytest.approx(theirs.times[:300], rel=1e-5)
    assert (sol.y - expected).abs().max() < 1e-10


def test_a_fixed_step_method_does_not_step_on_the_outputs():
    assert error(tz.solve(Tracking(100.0), [1.0], T, method="rk4", rtol=1e-6), 100) < 1e-5
    with pytest.raises(tz.SolverError, match="unstable") as caught:
        tz.solve(Tracking(100.0), [1.0], T, method="rk4", step_size=0.05)
    assert caught.value.partial.y.abs().max() <= 1


def test_a_chosen_step_gives_that_methods_own_answer():
    assert tz.solve(lambda t, y: -y, [1.0], [0, 1], method="euler", step_size=0.1).y[-1].item() == pytest.approx(
        0.9**10
    )


def test_one_member_is_not_lost_in_a_large_batch():
    rates = torch.cat([torch.tensor([30.0]), torch.zeros(9999)]).double()[:, None]
    batch, alone = tz.solve(Tracking(rates), [1.0], T, rtol=1e-5), tz.solve(Tracking(30.0), [1.0], T, rtol=1e-5)
    assert (batch.y[:, 0] - alone.y).abs().max() < 1e-8


def test_pulses_at_breakpoints_are_all_felt():
    pulses = lambda t, y: torch.ones_like(y) * float(0.5 <= t < 0.501 or 1 < t <= 1.001)  # noqa: E731
    for method in ("auto", "radau", "rk4"):
        sol = tz.solve(pulses, [0.0], T, method=method, breakpoints=[0.5, 0.501, 1, 1.001])
        assert sol.y[-1].item() == pytest.approx(0.002, abs=1e-12)


def test_integer_and_real_starts_are_promoted():
    assert tz.solve(lambda t, y: 1j * y, torch.tensor([1]), [0, math.pi / 2]).y[-1].item() == pytest.approx(1j)


def test_late_times_keep_their_precision_in_float32():
    assert tz.solve(lambda t, y: -y, torch.ones(1), 1e9 + T).y[-1].item() == pytest.approx(math.exp(-2), rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "dopri8", "radau", "scipy_solver"])
@pytest.mark.parametrize("field", [lambda t, y: y**2, lambda t, y: y**2 + 0 * (1 - t).sqrt()], ids=["pole", "nan"])
def test_a_failure_carries_its_time_and_the_solution_so_far(field, method):
    with pytest.raises(tz.SolverError) as caught:
        tz.solve(field, [1.0], T, method=method, max_steps=5000)
    partial = caught.value.partial
    assert caught.value.time == pytest.approx(1.0, abs=1e-3 if method != "scipy_solver" else 0.21)
    assert (partial.y[:, 0] - 1 / (1 - partial.t)).abs().max() < 1e-5


def test_a_hopeless_crawl_stops_long_before_its_budget():
    system = Tracking(1e9)
    with pytest.raises(tz.SolverError, match="radau"):
        tz.solve(system, [1.0], T, method="dopri5")
    assert len(system.times) < 15_000


@pytest.mark.parametrize("rate", [1e4, 1e8])
def test_auto_turns_stiff_and_stays_accurate_between_steps(rate):
    sol = tz.solve(Tracking(rate), [1.0], torch.linspace(0, 30, 1001).double())
    assert sol.stats["method"] == "radau"
    assert sol.stats["steps"] < 400
    assert error(sol, rate) < 3e-8


def test_radau_has_order_nine():
    def final_error(step):
        options = {"first_step": step, "min_step": step, "max_step": step}
        t, start = torch.tensor([0.0, 8.0]).double(), torch.tensor([1.0 + 0j], dtype=torch.complex128)
        y = torchdiffeq.odeint(lambda t, y: 1j * y, start, t, method="radau", rtol=1.0, atol=1.0, options=options)
        return abs(y[-1].item() - np.exp(8j))

    assert math.log2(final_error(2.0) / final_error(1.0)) == pytest.approx(9, abs=0.2)


def robertson(t, y):
    a, b, c = y
    return [-0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b**2, 3e7 * b**2]


@pytest.mark.parametrize("visible", [True, False], ids=["autograd", "differences"])
def test_radau_under_plain_odeint_matches_scipy(visible):
    t = torch.tensor([0, 0.1, 10, 1e3], dtype=torch.float64)
    expected = solve_ivp(robertson, (0, 1e3), [1, 0, 0], "LSODA", t.numpy(), rtol=1e-11, atol=1e-15).y.T
    field = lambda t, y: torch.stack(robertson(t, y if visible else y.detach()))  # noqa: E731
    y = torchdiffeq.odeint(field, torch.tensor([1.0, 0, 0]).double(), t, method="radau", rtol=1e-7, atol=1e-12)
    assert np.abs(y.numpy()[1:] / expected[1:] - 1).max() < 1e-6


@pytest.mark.parametrize("size", [3, 100], ids=["coupled", "stage by stage"])
def test_radau_is_batched_and_differentiable(size):
    basis = torch.linalg.qr(torch.randn(2, size, size, dtype=torch.float64))[0]
    matrix, start = basis * torch.logspace(0, 5, size).double() @ basis.mT, torch.randn(2, size, 1).double()
    scale = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    class Linear(tz.System):
        state_dims = 2

        def forward(self, t, y):
            return -scale * matrix @ y

    y = tz.solve(Linear(), start, [0, 1.0], method="radau", rtol=1e-6, atol=1e-8).y[-1]
    expected = torch.matrix_exp(-matrix) @ start
    assert (y - expected).abs().max() < 1e-7
    assert torch.autograd.grad(y.sum(), scale)[0].item() == pytest.approx(-(matrix @ expected).sum().item(), rel=1e-5)


def test_progress_runs_to_the_end():
    shares = []
    tz.solve(Tracking(1.0), [1.0], T, progress=shares.append)
    assert shares == sorted(shares) and shares[-1] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t": [1.0, 0.5]}, "increase strictly"),
        ({"t": 1.0}, "list of times"),
        ({"method": "ode45"}, "dopri5"),
        ({"rtol": -1}, "rtol"),
        ({"step_size": 0.1}, "fixed-step"),
        ({"y0": None}, "y0 must be a number"),
        ({"y0": torch.ones(1, requires_grad=True), "method": "scipy_solver"}, "loses gradients"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        tz.solve(Tracking(1.0), **{"y0": [1.0], "t": T, **arguments})


def test_importing_stays_light_and_changes_no_setting():
    code = (
        "import sys, torch; before = torch.get_default_dtype(), torch.get_rng_state().tolist()\n"
        "import torchznn as tz; [getattr(tz, name) for name in tz.__all__]\n"
        "assert before == (torch.get_default_dtype(), torch.get_rng_state().tolist())\n"
        "print([x for x in ('lightning', 'hydra', 'cvxpy', 'pandas', 'matplotlib') if x in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
