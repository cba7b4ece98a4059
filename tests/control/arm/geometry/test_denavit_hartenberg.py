"""`Arm.from_dh` against products of the textbook matrices."""

import functools
import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import torchznn as tz
from tests.control.arm.robots import PUMA, RIGHT, puma


def standard(theta, d, a, alpha):
    c, s, ca, sa = math.cos(theta), math.sin(theta), math.cos(alpha), math.sin(alpha)
    return np.array([[c, -s * ca, s * sa, a * c], [s, c * ca, -c * sa, a * s], [0, sa, ca, d], [0, 0, 0, 1]])


def craig(theta, d, a, alpha):
    c, s, ca, sa = math.cos(theta), math.sin(theta), math.cos(alpha), math.sin(alpha)
    return np.array([[c, -s, 0, a], [s * ca, c * ca, -sa, -sa * d], [s * sa, c * sa, ca, ca * d], [0, 0, 0, 1]])


def pose(rotation, position):
    return np.block([[rotation.as_matrix(), position[:, None]], [np.eye(4)[3]]])


@pytest.mark.parametrize("row", [standard, craig])
@pytest.mark.parametrize("seed", range(6))
def test_poses_are_the_products_of_the_rows(row, seed):
    random = np.random.default_rng(seed)
    theta, d, a, alpha, q = random.uniform(-3, 3, (5, seed + 1))
    slides = random.random(seed + 1) < 0.3
    base = pose(Rotation.from_euler("xyz", [0.3, (-1) ** seed * RIGHT, 1.1]), random.normal(size=3))
    tool = pose(Rotation.from_rotvec(random.normal(size=3)), random.normal(size=3))
    kinds = "".join("P" if slide else "R" for slide in slides)
    arm = tz.Arm.from_dh(d, a, alpha, theta, modified=row is craig, kinds=kinds, base=base, tool=tool)
    rows = map(row, theta + q * ~slides, d + q * slides, a, alpha)
    np.testing.assert_allclose(arm.pose(q), functools.reduce(np.matmul, [base, *rows, tool]), atol=1e-13)


def test_the_puma_560_is_the_same_arm_in_both_conventions():
    shifted = {"a": [0, *PUMA["a"][:-1]], "alpha": [0, *PUMA["alpha"][:-1]]}
    modified, q = tz.Arm.from_dh(PUMA["d"], **shifted, modified=True), np.random.default_rng(0).normal(size=(5, 6))
    np.testing.assert_allclose(modified.pose(q), puma().pose(q), atol=1e-14)
    np.testing.assert_allclose(modified.jacobian(q), puma().jacobian(q), atol=1e-14)


def test_a_tool_may_be_a_position():
    arm = tz.Arm.from_dh([0, 0], [0, 1], [0, 0], modified=True, tool=[2, 0, 0])
    np.testing.assert_allclose(arm.pose([0.3, 0.4]), tz.Arm.planar([1, 2]).pose([0.3, 0.4]), atol=1e-15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": [90, 0, -90, 90, -90, 0]}, "looks like degrees"),
        ({"a": [0, 1]}, "each of the 6 joints"),
        ({"d": 1.0}, "d must be a list"),
        ({"theta": [math.nan] * 6}, "theta must be finite"),
        ({"kinds": "RRX"}, "R or P"),
        ({"tool": np.ones((4, 4))}, "last row"),
        ({"base": [1, 2]}, "a position"),
    ],
)
def test_bad_tables(change, message):
    with pytest.raises(tz.InputError, match=message):
        tz.Arm.from_dh(**PUMA | change)
