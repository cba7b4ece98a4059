"""A network's `forward` is a pure tensor function."""

import pytest
import torch

import torchznn as tz
from tests.zeroing.cases import configured, gap, grid, tame, wave

F64 = torch.float64
SAMPLES = grid(1.0), torch.eye(2) + grid(1.0).sin()[:, None, None] * torch.tensor([[0.3, 0.1], [-0.2, 0.4]])


def large_sylvester():
    A = wave(*tame(17, 17))
    return tz.Sylvester(lambda t: A(t) + 4 * torch.eye(17), A, wave(*tame(17, 17)))


CASES = {
    "TZNN": lambda: tz.TZNN(configured("inverse"), "2 + t", tz.activations.PowerSigmoid(), noise="sin(t)"),
    "ZNN": lambda: tz.ZNN(configured("inverse"), lambda t, norm: 1 + norm),
    "GZNN": lambda: tz.GZNN(configured("glme4"), integral_gain=1.0),
    "NZNNV2": lambda: tz.NZNNV2(configured("glme2")),
    "NZNNV3": lambda: tz.NZNNV3(configured("glme5")),
    "DZNN": lambda: tz.DZNN(configured("glme4")),
    "GNN": lambda: tz.GNN(configured("glme1")),
    "IMRNN": lambda: tz.IMRNN(tz.Pseudoinverse(wave(*tame(3, 2)))),
    "Sylvester": lambda: tz.ZNN(configured("sylvester")),
    "large Sylvester": lambda: tz.ZNN(large_sylvester()),
    "program": lambda: tz.ZNN(configured("quadratic")),
    "Equation": lambda: tz.ZNN(tz.Equation(lambda t, x: x**3 + x.flip(0) / 2 - torch.sin(t), 2)),
    "tall Equation": lambda: tz.GNN(tz.Equation(lambda t, x: torch.cat([x**3, x]) - t, 2)),
    "samples": lambda: tz.ZNN(tz.Inverse(tz.Sampled(*SAMPLES))),
}


def field_of(model):
    """The rate of the unknown, as a function of the time and the unknown, and a state near the start."""
    state = model.initial_state()
    y, *rest = (state,) if isinstance(state, torch.Tensor) else state
    return lambda t, y: model(t, (y, *rest))[0] if rest else model(t, y), y + 0.1 * torch.randn_like(y)


@pytest.mark.parametrize("case", CASES)
def test_vmap_jacrev_and_grad_match_loops_and_differences(case):
    field, y = field_of(CASES[case]())
    t, direction, step = torch.tensor(0.4, dtype=F64), torch.randn_like(y), 1e-6
    times, states = torch.stack([t, 2 * t]), torch.stack([y, y + direction / 10])
    looped = torch.stack([field(*pair) for pair in zip(times, states, strict=True)])
    assert gap(torch.vmap(field)(times, states), looped) < 1e-9 * looped.abs().max()

    by_state = (field(t, y + step * direction) - field(t, y - step * direction)) / (2 * step)
    jacobian = torch.func.jacrev(field, 1)(t, y)
    assert gap(torch.tensordot(jacobian, direction, y.ndim), by_state) < 1e-6 * (1 + by_state.abs().max())

    by_time = (field(t + step, y) - field(t - step, y)).sum() / (2 * step)
    assert gap(torch.func.grad(lambda t: field(t, y).sum())(t), by_time) < 1e-5 * (1 + by_time.abs())
    assert gap(torch.autograd.grad(field(t.requires_grad_(), y).sum(), t)[0], by_time) < 1e-5 * (1 + by_time.abs())


def test_a_time_outside_the_samples_is_never_a_number():
    field, y = field_of(CASES["samples"]())
    rates = torch.vmap(field, (0, None))(torch.tensor([0.5, 3.0], dtype=F64), y)
    assert rates[0].isfinite().all() and rates[1].isnan().all()


@pytest.mark.parametrize("case", ["TZNN", "GNN", "Sylvester", "program", "Equation"])
def test_nothing_is_read_back(case, accelerator, device_counts):
    model = CASES[case]().to(accelerator)
    state, t = model.initial_state(), torch.tensor(0.4, dtype=F64).to(accelerator)
    model(t, state)
    with device_counts() as counts:
        model(t, state)
    assert counts.syncs == 0
