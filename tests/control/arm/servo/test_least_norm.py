import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

from torchznn.control.arm.servo.least_norm import ROUNDS, LeastNorm, Region


def problems(seed, scale):
    random = np.random.default_rng(seed)
    J, v, preferred = random.normal(size=(40, 3, 7)), scale * random.normal(size=(40, 3)), random.normal(size=(40, 7))
    low, high = -random.uniform(size=(40, 7)), random.uniform(size=(40, 7))
    low[:, 0], high[::2, 1] = -np.inf, np.inf
    return J, v, preferred, low, high


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("damping", [1e-5, 0.3])
def test_it_is_the_method_of_multipliers_from_any_first_guess(convert, damping):
    solve = LeastNorm()
    for seed, scale in enumerate((0.5, 2, 20)):
        data = problems(seed, scale)
        J, v, preferred, low, high, D = map(convert, (*data, np.full((1, 3), damping)))
        found = solve(J, v, preferred, Region(low, high), D)
        for u, J, v, preferred, low, high in zip(found, *data, strict=True):
            aim = v
            for _ in range(ROUNDS):
                system = np.r_[J, damping**0.5 * np.eye(7)], np.r_[aim, damping**0.5 * preferred]
                expected = lsq_linear(*system, (low, high), "bvls", tol=1e-15).x
                aim = aim + v - J @ expected
            np.testing.assert_allclose(u, expected, atol=1e-7)


def test_damping_leaves_no_bias_and_bounds_the_speed():
    J, v, *_ = problems(0, 1)
    free = np.full((40, 7), np.inf)
    u = LeastNorm()(J, v, None, Region(-free, free), np.full((1, 3), 1e-4))
    np.testing.assert_allclose(u, (np.linalg.pinv(J) @ v[..., None])[..., 0], atol=1e-12)
    values = np.logspace(-9, 0, 40)[:, None, None]
    u = LeastNorm()(
        values, np.ones((40, 1)), None, Region(-free[:, :1], free[:, :1]), np.full((1, 1), ROUNDS * 0.002**2)
    )
    assert 0.5 / 0.002 < u.max() < 0.7 / 0.002
