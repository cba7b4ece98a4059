import numpy as np
import pytest
import torch

import torchznn as tz

SIGNATURES = [(p, n - p) for n in range(5) for p in range(n + 1)]


@pytest.mark.parametrize(("p", "q"), SIGNATURES)
def test_products_and_conjugates_agree_with_kingdon(p, q):
    kingdon = pytest.importorskip("kingdon")
    algebra, peer = tz.Clifford(p, q), kingdon.Algebra(signature=[1] * p + [-1] * q)
    names = ["e" if name == "1" else name for name in algebra.blades]
    a, b = torch.randn(2, algebra.dim, dtype=torch.float64)
    x, y = (peer.multivector(dict(zip(names, value.tolist(), strict=True))) for value in (a, b))
    for ours, theirs in ((algebra.product(a, b), x * y), (algebra.conjugate(a), x.conjugate())):
        np.testing.assert_allclose(ours, [getattr(theirs, name) for name in names], atol=1e-13)


def test_special_cases():
    a, b = torch.randn(2, 5, dtype=torch.complex128)
    product = tz.Clifford.complex().product(torch.view_as_real(a), torch.view_as_real(b))
    torch.testing.assert_close(torch.view_as_complex(product.contiguous()), a * b)
    assert tz.Clifford.real().product([2], [3]).tolist() == [6]
    quaternions, (one, i, j, k) = tz.Clifford.quaternion(), torch.eye(4)
    assert quaternions.product(quaternions.product(i, j), k).equal(-one)
    x = torch.randn(4)
    torch.testing.assert_close(quaternions.product(quaternions.conjugate(x), x), quaternions.norm(x) ** 2 * one)


def test_large_algebra_is_associative_in_blocks():
    algebra = tz.Clifford(5, 4)
    a, b, c = torch.randn(3, 2, 512, dtype=torch.float64)
    torch.testing.assert_close(algebra.product(algebra.product(a, b), c), algebra.product(a, algebra.product(b, c)))


def test_real_form_broadcasting_and_gradients():
    algebra = tz.Clifford(1, 2)
    weights, x = torch.randn(4, 2, 3, 8, dtype=torch.float64), torch.randn(3, 8, dtype=torch.float64)
    torch.testing.assert_close(algebra.real_form(weights) @ x.flatten(), algebra.product(weights, x).sum(-2).flatten(1))
    assert torch.autograd.gradcheck(algebra.product, (weights[0, :, :1].requires_grad_(), x.requires_grad_()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.Clifford(6, 5), "limit is 10"),
        (lambda: tz.Clifford(-1, 2), "whole number"),
        (lambda: tz.Clifford(0, 2).product([1, 2, 3], [1, 2, 3, 4]), "4 coefficients"),
        (lambda: tz.Clifford(0, 1).product(torch.ones(3, 2), torch.ones(4, 2)), "do not broadcast"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()
