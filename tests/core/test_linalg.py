import pytest
import torch

from torchznn.core.linalg import Factor


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (4, 4)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.float32])
@pytest.mark.parametrize("least", [0.5, 1e-2, 1e-4, 0.0])
def test_the_error_scales_with_the_condition_number(shape, dtype, least):
    left, _, right = torch.linalg.svd(torch.randn(3, *shape, dtype=torch.promote_types(dtype, torch.float64)), False)
    values = torch.tensor([1, 1, 0.7, least], dtype=torch.float64)
    factor, size = Factor((1e3 * left * values @ right).to(dtype)), 1 / (least or 1)
    expected = right.mH * values.reciprocal().nan_to_num(0, 0) @ left.mH / 1e3
    assert factor.rank.tolist() == [4 if least else 3] * 3
    assert (factor.pinv - expected).abs().max() * 1e3 < 100 * torch.finfo(dtype).eps * size**2
    assert factor.log_volume == pytest.approx(float((1e3 * values[values > 0]).log().sum()), abs=1e-2)


def test_the_gradient_at_a_deficient_rank_and_repeated_singular_values():
    parts = [torch.eye(*shape, dtype=torch.complex128).requires_grad_() for shape in ((5, 2), (2, 4))]
    assert torch.autograd.gradcheck(lambda left, right: Factor(left @ right).pinv, parts)
