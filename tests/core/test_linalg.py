import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from torchznn.core.linalg import Factor

F64 = torch.float64


def with_values(count, shape, values, dtype=F64):
    """Matrices with these singular values, and their pseudoinverses."""
    values = torch.as_tensor(values, dtype=F64)
    left, _, right = torch.linalg.svd(torch.randn(count, *shape, dtype=torch.promote_types(dtype, F64)), False)
    return (left * values @ right).to(dtype), right.mH * values.reciprocal().nan_to_num(0, 0) @ left.mH


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (4, 4)])
@pytest.mark.parametrize("dtype", [F64, torch.complex128, torch.float32])
@pytest.mark.parametrize("least", [0.5, 1e-2, 1e-4, 0.0])
def test_the_error_scales_with_the_condition_number(shape, dtype, least):
    values = 1e3 * torch.tensor([1, 1, 0.7, least], dtype=F64)
    (A, expected), size = with_values(3, shape, values, dtype), 1 / (least or 1)
    factor = Factor(A)
    assert factor.rank.tolist() == [4 if least else 3] * 3
    assert factor.log_volume == pytest.approx(float(values[values > 0].log().sum()), abs=1e-2)
    for pinv in (factor.pinv, Factor(A, 4 if least else 3, pure=True).pinv, Factor(A, pure=True).pinv):
        assert (pinv - expected).abs().max() * 1e3 < 100 * torch.finfo(dtype).eps * size**2


@pytest.mark.parametrize("shape", [(7, 5), (5, 7), (5, 5)])
@pytest.mark.parametrize("dtype", [F64, torch.complex128, torch.float32])
@pytest.mark.parametrize("least", [0.5, 2e-2, 3e-3, 1e-4])
def test_many_deficient_matrices_are_as_accurate_as_one(shape, dtype, least):
    A, expected = with_values(100, shape, [1e-7, 0.7e-7, least * 1e-7, 0, 0], dtype)
    factor = Factor(A, torch.tensor([3]))
    assert (factor.pinv - expected).abs().max() < 100 * torch.finfo(dtype).eps / least * expected.abs().max()
    assert factor.log_volume == pytest.approx(math.log(0.7e-21 * least), abs=3e-2)
    assert (factor.row_projector - expected @ A.to(expected)).abs().max() < 300 * torch.finfo(dtype).eps / least
    assert not factor.full


def test_many_deficient_matrices_need_no_svd(monkeypatch):
    A, expected = with_values(60, (12, 9), [3, 2, 1, 1, 0.1, 0, 0, 0, 0])
    monkeypatch.delattr(torch.linalg, "svd")
    assert (Factor(A, 5).pinv - expected).abs().max() < 1e-12


@pytest.mark.parametrize("values", [[1, 1, 0, 0], [1, 1, 1e-17, 0], [1, 1, 1, 1e-12], [1, 1, 1, 1e-5], [1, 1, 1, 1]])
def test_one_of_many_that_has_another_rank_is_marked(values):
    A = with_values(100, (6, 4), [1, 1, 1, 0])[0]
    A[37] = with_values(1, (6, 4), values)[0]
    A[61] = math.nan
    factor = Factor(A.view(10, 10, 6, 4), torch.tensor(3))
    assert factor.log_volume.flatten().isnan().nonzero().flatten().tolist() == [37, 61]
    assert factor.pinv[6, 1].isnan().all()


def exact_pinv(left, right):
    """(LR)† in rational arithmetic, for L and R of full rank."""

    def solve(matrix, target):
        table = np.concatenate([matrix, target], 1)
        for i in range(len(table)):
            table[i] /= table[i, i]
            for j in set(range(len(table))) - {i}:
                table[j] -= table[j, i] * table[i]
        return table[:, len(table) :]

    L, R = (np.vectorize(Fraction)(side) for side in (left, right))
    return torch.from_numpy((R.T @ solve(R @ R.T, solve(L.T @ L, L.T))).astype(float))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("shape", "rank"), [((4, 4), 4), ((6, 3), 3), ((3, 6), 3), ((5, 4), 2), ((4, 5), 3)])
@pytest.mark.parametrize("side", ["rows", "columns"])
@pytest.mark.parametrize(("dtype", "decades"), [(F64, 10), (torch.float32, 4)])
def test_units_do_not_change_the_rank_or_the_accuracy(seed, shape, rank, side, dtype, decades):
    random = np.random.default_rng(seed)
    left, right = (np.linalg.qr(random.normal(size=(size, rank)))[0] for size in shape)
    scaled = left if side == "rows" else right
    scaled *= 10.0 ** random.permutation(np.linspace(-decades, decades, len(scaled)))[:, None]
    A, expected = torch.from_numpy(left @ right.T).to(dtype), exact_pinv(left, right.T)
    # Each column of A† belongs to a row of A, and has its units.
    units = A.double().abs().amax(1 if side == "rows" else 0, keepdim=True).T
    scale = (expected * units).abs().max() / units
    assert Factor(A).rank == rank
    for factor in (Factor(A), Factor(A.expand(200, -1, -1), rank), Factor(A, rank, pure=True)):
        assert ((factor.pinv - expected) / scale).abs().max() < (1e-9 if dtype == F64 else 2e-3)
        assert factor.log_volume.isfinite().all()


def test_rounding_residue_is_no_row_in_small_units():
    A = torch.tensor([[300.0, 0], [0, math.cos(math.pi / 2)]], dtype=F64)
    assert Factor(A).pinv.tolist() == [[1 / 300, 0], [0, 0]]
    assert Factor(A, 2).log_volume.isnan()
    assert Factor(A, target=torch.tensor([[1.0], [1e-17]], dtype=F64)).rank == 2


@pytest.mark.parametrize("angle", [1e-3, 1e-5, 1e-7, 1e-8, 1e-10])
def test_a_projector_with_a_tiny_row_keeps_its_rank(angle):
    direction = torch.tensor([[math.cos(angle)], [math.sin(angle)]], dtype=F64)
    projector = torch.eye(2) - direction @ direction.T
    assert Factor(projector).rank == 1
    assert (Factor(projector, 1).pinv - projector).abs().max() < 1e-14


@pytest.mark.parametrize(("count", "pure"), [(1, False), (1, True), (80, False)])
def test_derivatives_at_a_deficient_rank_and_repeated_singular_values(count, pure):
    parts = [torch.eye(*shape, dtype=torch.complex128).requires_grad_() for shape in ((5, 2), (2, 4))]

    def pinv(left, right):
        return Factor((left @ right).expand(count, -1, -1), 2, pure=pure).pinv[0]

    assert torch.autograd.gradcheck(pinv, parts, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(pinv, parts, fast_mode=True)


@pytest.mark.parametrize(("shape", "rank"), [((3, 3), 3), ((5, 3), 3), ((3, 5), 3), ((5, 4), 2), ((5, 4), None)])
def test_the_pure_mode_under_transforms(shape, rank):
    left, right = torch.randn(4, shape[0], rank or 2, dtype=F64), torch.randn(rank or 2, shape[1], dtype=F64)
    ours, theirs = (lambda x: Factor(x @ right, rank, pure=True).pinv), (lambda x: (x @ right).pinverse(1e-10))
    jacrev, jacfwd = torch.func.jacrev, torch.func.jacfwd
    for transform in (lambda f: f, jacrev, jacfwd, lambda f: jacfwd(jacrev(f)), lambda f: jacfwd(jacfwd(f))):
        expected = torch.stack([transform(theirs)(x) for x in left])
        assert torch.allclose(torch.vmap(transform(ours))(left), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.parametrize("rows", [3, 4])
def test_the_gradient_with_rows_in_different_units(dtype, rows):
    units = torch.tensor([[1e15], [1e7], [1], [1e-8]], dtype=F64)[:rows]
    A, b = torch.randn(rows, 3, dtype=dtype, requires_grad=True), torch.randn(rows, 1, dtype=dtype)
    (ours,) = torch.autograd.grad((Factor(units * A).pinv @ (units * b)).abs().sum(), A)
    assert torch.allclose(ours, torch.autograd.grad(torch.linalg.solve(A[:3], b[:3]).abs().sum(), A)[0], rtol=1e-10)
