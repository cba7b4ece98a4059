"""A guarded derivative is right or it raises, in every mix of modes."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

import torchznn as tz
from torchznn.core.guards import first_order_only, no_derivative, no_derivative_by

X = torch.tensor(4.0, dtype=torch.float64)


def root(x):
    """√x by one Newton step from the answer, whose second derivative would be 0."""
    y = x.detach().sqrt()
    return first_order_only(y - (y**2 - x) / (2 * y))


def by_autograd(function):
    def derivative(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, create_graph=True)[0]

    return derivative


def by_duals(function):
    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    return derivative


FUNC = [torch.func.grad, torch.func.jacrev, torch.func.jacfwd]


@pytest.mark.parametrize("mode", [*FUNC, by_autograd, by_duals])
def test_a_first_derivative_passes(mode):
    assert mode(root)(X).item() == 0.25


@pytest.mark.parametrize(
    ("outer", "inner"),
    [*itertools.product(FUNC, FUNC), (by_autograd, by_autograd), (by_autograd, by_duals), (by_duals, by_autograd)],
)
def test_a_second_derivative_raises(outer, inner):
    with pytest.raises(tz.InputError, match="first derivative only"):
        outer(inner(root))(X)


@pytest.mark.parametrize("mode", [*FUNC, by_autograd, by_duals])
def test_one_derivative_is_refused_and_the_others_stay(mode):
    other = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    assert mode(lambda x: no_derivative_by(x * other, [other], "refused"))(X).item() == 3
    for function in (lambda x: no_derivative_by(x * other, [x], "refused"), lambda x: no_derivative(2 * x, "refused")):
        with pytest.raises(tz.InputError, match="refused"):
            mode(function)(X)
