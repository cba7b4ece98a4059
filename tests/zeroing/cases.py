"""Problems that several test files use."""

from pathlib import Path

import numpy as np
import torch
import yaml

import torchznn as tz

MODELS = ["GZNN", "NZNNV1", "NZNNV2", "NZNNV3", "DZNN"]
CONF = Path(__file__).parents[2] / "conf"


def grid(stop, points=21, start=0.0):
    return torch.linspace(start, stop, points, dtype=torch.float64)


def gap(a, b):
    a, b = (x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in (a, b))
    return float((a - b).detach().abs().max())


def configured(name):
    settings = yaml.safe_load((CONF / "problem" / f"{name}.yaml").read_text())
    del settings["defaults"]
    return getattr(tz, settings.pop("_target_").split(".")[1])(**settings)


def wave(base, swing):
    return lambda t: base + torch.sin(t) * swing


def tame(rows, columns, dtype=torch.float64, batch=()):
    """A base and a swing whose sum keeps its singular values between 0.5 and 1.5."""
    left, _, right = torch.linalg.svd(torch.randn(*batch, rows, columns, dtype=dtype), full_matrices=False)
    swing = torch.randn(*batch, rows, columns, dtype=dtype)
    return left @ right, 0.3 * swing / torch.linalg.matrix_norm(swing, 2)[..., None, None]


def waves(m, n, k, h, dtype=torch.float64):
    """A problem, and a NumPy function with its matrices and their derivatives."""
    parts = [tame(m, n, dtype), (torch.randn(m, h, dtype=dtype), torch.randn(m, h, dtype=dtype)), tame(k, h, dtype)]
    arrays = [(base.numpy(), swing.numpy()) for base, swing in parts]

    def coefficients(t):
        return [base + np.sin(t) * swing for base, swing in arrays] + [np.cos(t) * swing for _, swing in arrays]

    return tz.MatrixEquation(*(wave(*part) for part in parts)), coefficients


def least_squares(problem, t):
    """A†BC† by torch's own pseudoinverse."""
    A, B = problem.A(t), problem.B(t)
    left = torch.linalg.pinv(A, rtol=1e-10) @ B
    return left @ torch.linalg.pinv(problem.C(t), rtol=1e-10) if "C" in problem.names else left
