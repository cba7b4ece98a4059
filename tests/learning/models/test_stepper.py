import pytest
import torch

import torchznn as tz
from torchznn.learning.models.stepper import Stepper


class Lagged(Stepper):
    def __init__(self, feedthrough=False, pole=0.5):
        super().__init__(1, 1, 1.0, output_lags=2, input_lags=3, feedthrough=feedthrough)
        self.pole = pole

    def advance(self, y, u):
        return self.pole * y[..., 1, :] - 0.2 * y[..., 0, :].sin() + u[..., 2, :] + 0.1 * u[..., 0, :] ** 2


@pytest.mark.parametrize("feedthrough", [False, True])
def test_simulate_equals_a_naive_loop_with_a_clamp(feedthrough):
    model = Lagged(feedthrough)
    model.limits = torch.tensor([[-1.0], [1.5]], dtype=torch.float64)
    u, y = torch.randn(300).double(), list(torch.rand(3).double())
    for k in range(3, 300):
        newest = k if feedthrough else k - 1
        y.append((0.5 * y[k - 1] - 0.2 * y[k - 2].sin() + u[newest] + 0.1 * u[newest - 2] ** 2).clamp(-1, 1.5))
    torch.testing.assert_close(model.simulate(y[:3], u)[:, 0], torch.stack(y))


def test_batches_broadcast_behind_time():
    model, past, u = Lagged(), torch.randn(3, 1), torch.randn(9, 4, 1)
    torch.testing.assert_close(model.simulate(past, u)[:, 2], model.simulate(past, u[:, 2]))


def test_the_jacobian_is_by_outputs_and_then_inputs():
    y, u = torch.randn(2, 1), torch.randn(3, 1)
    expected = torch.tensor([[-0.2 * y[0, 0].cos(), 0.5, 0.2 * u[0, 0], 0.0, 1.0]])
    torch.testing.assert_close(Lagged().linearize(y, u)[1], expected)


def test_an_overflow_keeps_the_rows_before_it():
    with pytest.raises(tz.SolverError, match="overflows at row") as caught:
        Lagged(pole=1e30).simulate([1, 1, 1], [0] * 1000)
    assert len(caught.value.partial) == 13 and caught.value.partial.isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0], [0] * 5), "first 3 rows"),
        (([0, 0, 0], [0]), "covers the whole run"),
        (([0, 0, 0], [[0, 0]] * 5), r"u must have shape \(rows, 1\)"),
        (([0, 0, 0], None, 5), "has inputs"),
        (([0, float("nan"), 0], [0] * 5), "y_past must be finite"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        Lagged().simulate(*arguments)
