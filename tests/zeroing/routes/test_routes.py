"""Both routes, plain torchdiffeq and the paper's Kronecker form give one trajectory."""

import numpy as np
import pytest
import torch
import torchdiffeq
from hypothesis import given, settings
from hypothesis import strategies as st

import torchznn as tz
from tests.zeroing import kronecker
from tests.zeroing.cases import MODELS, configured, gap, grid, least_squares, tame, wave, waves


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", ["TZNN", *MODELS])
def test_four_ways_agree_over_the_transient(name, dtype):
    problem, coefficients = waves(*((3, 3, 2, 2) if name == "TZNN" else (4, 3, 2, 3)), dtype)
    model, t, y0 = getattr(tz, name)(problem, gain=3.0), grid(1.0), torch.randn(3, 2, dtype=dtype)
    expected = kronecker.trajectory(name, coefficients, y0.numpy(), t.numpy(), lambda E: -3 * E)
    fast, slow = tz.solve(model, y0, t), tz.solve(model, y0, t, method="dopri5")
    plain = torchdiffeq.odeint(model, model.initial_state(y0, t[0]), t, rtol=1e-8)
    assert (fast.stats["method"], slow.stats["method"]) == ("error coordinates", "dopri5")
    assert gap(fast.y, expected) < 1e-8
    assert gap(slow.y, expected) < 1e-7
    assert gap(plain[0] if isinstance(plain, tuple) else plain, expected) < 1e-6
    assert all(gap(fast.states[key], slow.states[key]) < 1e-7 for key in fast.states)
    assert gap(fast.errors["E"], fast.errors["E"][0] * torch.exp(-3 * t)) < 1e-12


@pytest.mark.parametrize("name", ["TZNN", *MODELS])
def test_a_nonlinear_law_on_complex_errors_agrees(name):
    problem, coefficients = waves(*((3, 3, 2, 2) if name == "TZNN" else (4, 3, 2, 3)), torch.complex128)
    model, t = getattr(tz, name)(problem, 2.0, activation=torch.sinh), grid(1.0)
    y0 = torch.randn(3, 2, dtype=torch.complex128)
    law = lambda E: -2 * (np.sinh(E.real) + 1j * np.sinh(E.imag))  # noqa: E731
    expected = kronecker.trajectory(name, coefficients, y0.numpy(), t.numpy(), law)
    assert gap(tz.solve(model, y0, t).y, expected) < 1e-8
    assert gap(tz.solve(model, y0, t, method="dopri5").y, expected) < 1e-7


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_deficient_example_agrees_with_the_kronecker_form(name):
    def coefficients(t):
        column, row = 1 + np.sin(t) / np.arange(1, 5), np.array([5 + np.cos(t), -3 + np.sin(t)])
        rate = np.cos(t) / np.arange(1, 5)
        values = np.outer(column, [1] * 4), np.outer(column, [3, 2]), np.outer([1, 1], row)
        return *values, np.outer(rate, [1] * 4), np.outer(rate, [3, 2]), np.outer([1, 1], [-np.sin(t), np.cos(t)])

    y0, t = np.tile([1.0, 2.0], (4, 1)), grid(0.6)
    expected = kronecker.trajectory(name, coefficients, y0, t.numpy(), lambda E: -10 * E)
    sol = tz.solve(getattr(tz, name)(configured("glme4")), y0, t)
    assert sol.stats["method"] == "collocation"
    assert gap(sol.y, expected) < 1e-7 * np.abs(expected).max()


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("example", range(1, 7))
def test_the_papers_examples_reach_the_named_solution(example, second):
    problem, t = configured(f"glme{example}"), grid(10.0, 3)
    y0 = torch.arange(1.0, problem.shape[1] + 1).double().expand(problem.shape) if second else None
    best = limit = least_squares(problem, 10.0)
    if second:
        A, C = problem.A(10.0), problem.C(10.0)
        limit = best + y0 - torch.linalg.pinv(A, rtol=1e-10) @ A @ y0 @ C @ torch.linalg.pinv(C, rtol=1e-10)
        assert float((limit - best).norm()) == pytest.approx([0, 0, 0, 1.4, 1.7, 3.2][example - 1], abs=0.06)
    for name in MODELS + ["TZNN"] * (example == 1):
        sol = tz.solve(getattr(tz, name)(problem), y0, t)
        assert (sol.y[-1] - (best if name == "DZNN" else limit)).norm() < 1e-7, name


def test_the_first_example_settles_at_the_known_times():
    problem, t = configured("glme1"), grid(2.0, 201)
    times = {"NZNNV1": 1.03, "NZNNV3": 1.03, "TZNN": 1.06, "GZNN": 1.11, "DZNN": 1.29, "NZNNV2": 1.77}
    for name, expected in times.items():
        sol = tz.solve(getattr(tz, name)(problem), None, t)
        far = torch.linalg.matrix_norm(sol.y - least_squares(problem, t)) > 1e-3
        assert float(t[far][-1]) == pytest.approx(expected, abs=0.0151), name
    assert float(tz.solve(tz.GZNN(problem), None, t).residual[0]) > 28_227


sizes = st.integers(1, 4)


@settings(max_examples=20)
@given(sizes, sizes, sizes, sizes, sizes, sizes, st.booleans(), st.integers(0, 1000))
def test_any_shape_and_rank(m, n, k, h, rank_a, rank_c, is_complex, seed):
    torch.manual_seed(seed)
    dtype = torch.complex128 if is_complex else torch.float64

    def of_rank(rows, columns, rank):
        rank = min(rows, columns, rank)
        left, right = wave(*tame(rows, rank, dtype)), wave(*tame(rank, columns, dtype))
        return lambda t: left(t) @ right(t)

    problem = tz.MatrixEquation(of_rank(m, n, rank_a), wave(*tame(m, h, dtype)), of_rank(k, h, rank_c))
    start = {name: torch.randn(shape, dtype=dtype) for name, shape in {"Y": (n, k), "X": (n, m), "Z": (h, k)}.items()}
    t, loose = grid(1.0, 3), {"rtol": 1e-6, "atol": 1e-8}
    assert gap(tz.solve(tz.DZNN(problem, 25.0), start, t, **loose).y[-1], least_squares(problem, 1.0)) < 1e-5
    model = [tz.GZNN, tz.NZNNV1, tz.NZNNV3, tz.ZNN][seed % 4](problem, 25.0)
    assert tz.solve(model, start["Y"], t, **loose).residual[-1] < 1e-5


@pytest.mark.parametrize("name", ["ZNN", "GZNN", "NZNNV1", "NZNNV3", "DZNN"])
def test_the_settled_error_scales_with_the_condition_number(name):
    U, V = (torch.linalg.qr(torch.randn(size, 4, dtype=torch.float64))[0] for size in (6, 4))
    spin = torch.randn(4, 4, dtype=torch.float64)
    values, truth = torch.logspace(0, -6, 4, dtype=torch.float64), wave(*tame(4, 2))

    def A(t):
        return U * values @ torch.matrix_exp(t * (spin - spin.T) / 4) @ V

    sol = tz.solve(getattr(tz, name)(tz.MatrixEquation(A, lambda t: A(t) @ truth(t))), None, grid(10.0, 51))
    assert sol.stats["method"] == "error coordinates"
    assert gap(sol.y[-10:], torch.stack([truth(t) for t in sol.t[-10:]])) < 1e-8


@pytest.mark.parametrize("method", ["auto", "dopri5"])
@pytest.mark.parametrize("name", ["GZNN", "NZNNV2", "DZNN"])
def test_a_member_of_a_batch_is_what_it_is_alone(name, method):
    (base, swing), B, C = tame(3, 2, batch=(2, 1, 1)), wave(*tame(3, 2)), wave(*tame(2, 2))
    gains, y0, t = torch.tensor([[2.0], [9.0]]), torch.randn(3, 2, 2, dtype=torch.float64), grid(0.5, 6)
    kind = getattr(tz, name)
    sol = tz.solve(kind(tz.MatrixEquation(wave(base, swing), B, C), gains), y0, t, method=method)
    alone = tz.solve(kind(tz.MatrixEquation(wave(base[1, 0, 0], swing[1, 0, 0]), B, C), 2.0), y0[2], t)
    assert sol.y.shape == (6, 2, 2, 3, 2, 2)
    assert gap(sol.y[:, 1, 0, 2], alone.y) < 1e-7
    assert gap(sol.residual[:, 1, 0, 2], alone.residual) < 1e-7


def test_members_of_a_batch_may_differ_in_rank():
    A = torch.tensor([[[1.0, 0], [0, 2]], [[1, 1], [1, 1]]], dtype=torch.float64)
    B, t = [["sin(t)"], [1]], grid(1.0)
    sol = tz.solve(tz.ZNN(tz.MatrixEquation(A, B), activation=torch.sinh), None, t)
    for member in range(2):
        assert (
            gap(sol.y[:, member], tz.solve(tz.ZNN(tz.MatrixEquation(A[member], B), 10, torch.sinh), None, t).y) < 1e-6
        )


@pytest.mark.parametrize("method", ["auto", "dopri5"])
@pytest.mark.parametrize("name", MODELS)
def test_float32_stays_float32(name, method):
    problem, _ = waves(4, 3, 2, 3, torch.float32)
    sol = tz.solve(getattr(tz, name)(problem), None, torch.linspace(0, 2, 5), method=method)
    assert sol.y.dtype == sol.residual.dtype == sol.t.dtype == torch.float32
    assert gap(sol.y[-1], least_squares(problem, 2.0)) < 1e-4


def test_formulas_take_the_precision_of_their_company():
    problem, t = configured("glme1"), torch.linspace(0, 1, 3)
    assert tz.solve(tz.GZNN(problem), None, t).y.dtype == torch.float64
    assert tz.solve(tz.GZNN(problem), torch.zeros(4, 2), t).y.dtype == torch.float32
    assert tz.solve(tz.GZNN(problem).to(torch.float32), None, t).y.dtype == torch.float32
    assert tz.solve(tz.GZNN(tz.MatrixEquation([[2]], [["exp(i*t)"]])), [[0]], t).y.dtype == torch.complex128


@pytest.mark.parametrize("method", ["auto", "dopri5", "radau"])
@pytest.mark.parametrize(("name", "rank"), [("GZNN", 2), ("NZNNV2", 2), ("NZNNV3", 2), ("DZNN", 1), ("NZNNV1", 1)])
def test_gradients_match_differences(name, rank, method):
    (base, swing), B, t = tame(3, rank), wave(*tame(3, 2)), grid(0.3, 3)
    mix = tame(rank, 2)[0]

    def loss(gain, y0, scale):
        problem = tz.MatrixEquation(lambda t: (base + torch.sin(scale * t) * swing) @ mix, B, [[1, "t/3"], [0, 1]])
        return (
            tz.solve(getattr(tz, name)(problem, gain), y0 * torch.ones(2, 2).double(), t, method=method)
            .y.square()
            .sum()
        )

    point = torch.tensor([3.0, 0.7, 1.3], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(*point), point)
    direction = 1e-4 * torch.tensor([1.0, -0.3, 2.0], dtype=torch.float64)
    with torch.no_grad():
        difference = (loss(*(point + direction)) - loss(*(point - direction))) / 2
    assert gradient.abs().min() > 1e-4
    assert float(gradient @ direction) == pytest.approx(float(difference), rel=1e-4)


def test_a_network_is_a_module():
    samples = tz.Sampled(grid(1.0), torch.rand(21, 1, 1).double() + 1)
    model = tz.DZNN(tz.MatrixEquation(samples, torch.ones(1, 1).double()), torch.nn.Parameter(torch.tensor(4.0)))
    other = tz.DZNN(
        tz.MatrixEquation(tz.Sampled(grid(1.0), np.ones((21, 1, 1))), [[5.0]]), torch.nn.Parameter(torch.ones(()))
    )
    tz.solve(other, None, [0.0, 1.0])
    other.load_state_dict(model.state_dict())
    assert [name for name, _ in model.named_parameters()] == ["law.gain"]
    assert torch.equal(tz.solve(other, None, [0.0, 1.0]).y, tz.solve(model, None, [0.0, 1.0]).y)


def test_chunks_do_not_change_the_result(monkeypatch):
    model, t = tz.NZNNV2(waves(3, 2, 2, 2)[0], "2 + t", integral_gain=1.0), grid(1.0, 31)
    whole = tz.solve(model, None, t)
    monkeypatch.setattr("torchznn.zeroing.problems.base._CHUNK", 500)
    assert gap(tz.solve(model, None, t).y, whole.y) < 1e-7


def test_one_time_gives_the_start():
    for method in ("auto", "dopri5", "rk4"):
        assert tz.solve(tz.GZNN(configured("glme1")), torch.ones(4, 2), [2.0], method=method).y.tolist() == [
            [[1, 1]] * 4
        ]
