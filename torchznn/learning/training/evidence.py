"""Weight penalties that set themselves by the evidence (MacKay, "Bayesian interpolation", 1992)."""

import torch
from torch import Tensor

from torchznn.learning.models.regressors import FREE

_LINEAR_PRECISION, _HIDDEN_PRECISIONS = 0.01, (0.003, 3.0)
_LARGEST_CHANGE = 3.0
_PRECISIONS = (1e-6, 1e6)


def first_precision(hidden: Tensor, groups: Tensor, samples: int) -> Tensor:
    """α for each weight, given which ones are `hidden`, so that the output is not linear in them.

    The hidden weights start under a firm penalty where the data are few. Where they are many, one would prune
    features before the neurons have found their use.
    """
    firm = min(max(200 * (len(groups) / samples) ** 2, _HIDDEN_PRECISIONS[0]), _HIDDEN_PRECISIONS[1])
    return (firm * hidden.double() + _LINEAR_PRECISION * (~hidden).double()) * (groups != FREE)


def correlation_time(power: Tensor) -> float:
    """1 + 2Σρ up to the first zero of the autocorrelation ρ, from a power spectrum padded to twice its length."""
    covariance = torch.fft.irfft(power)[: len(power) - 1]
    if not covariance[0] > 0:
        return 1.0
    return float(2 * (covariance * (covariance > 0).cumprod(0)).sum() / covariance[0] - 1)


def reestimate(
    precision: Tensor, groups: Tensor, weights: Tensor, curvature: Tensor, loss: float, samples: float, noise: float
) -> tuple[Tensor, float]:
    """The next precisions α = γ/‖w‖² of the groups, and the next `noise`; a weight's penalty is noise·α·w².

    Args:
        precision: α for each weight, 0 for a free one.
        groups: the group of each weight.
        weights: their values.
        curvature: the mean of JᵀJ.
        loss: the mean squared error.
        samples: the number of independent errors.
        noise: the errors' variance over that number.
    """
    matrix = curvature + torch.diag(noise * precision + 1e-12 * curvature.diagonal() + 1e-300)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        return precision, noise
    # γ: how far the data, and not the penalty, determine each weight.
    determined = (1 - noise * precision * torch.cholesky_inverse(factor).diagonal()).clamp(0, 1) * (groups != FREE)
    same = (groups[:, None] == groups.unique()).to(weights.dtype)
    wanted = same @ ((determined @ same) / (weights.square() @ same).clamp_min(1e-300))
    bounded = wanted.clamp(precision / _LARGEST_CHANGE, precision * _LARGEST_CHANGE).clamp(*_PRECISIONS)
    return bounded * (groups != FREE), loss / max(samples - float(determined.sum()), samples / 2)
