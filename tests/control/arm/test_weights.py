"""Weights against SciPy's least squares."""

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import torchznn as tz
from tests.control.arm.robots import FIVE_START, PUMA, PUMA_START, five_joints, puma
from torchznn.control.arm import Circle, Waypoints

ARM, T = five_joints(), torch.linspace(0, 4, 21, dtype=torch.float64)
# The turret must turn, which the held orientation forbids.
PATH = Circle(ARM.pose(FIVE_START), 0.06, 4.0, "yx")


@pytest.mark.parametrize("weights", [(1, 0.001), (1, 1e-9), {"orientation": 0}, [5, 5, 5, 0.005, 0.005, 0.005]])
def test_a_five_joint_arm_keeps_its_position(weights):
    motion = ARM.track(PATH, FIVE_START, T, weights=weights)
    assert motion.error.max() < 1e-6
    assert 0.02 < motion.rotation_error.max() < 0.5


def test_without_weights_it_loses_the_position_and_is_told_of_them():
    assert ARM.track(PATH, FIVE_START, T, tolerance=None).error.max() > 0.005
    with pytest.raises(tz.SolverError, match="5 joints cannot set 6 coordinates.*weights"):
        ARM.track(PATH, FIVE_START, T)


@pytest.mark.parametrize("weights", [(1, 1), (1, 0.6), (1, 0.2), (1, 0.01), (0.1, 1)])
def test_the_arm_settles_at_the_weighted_least_squares_fit(weights):
    target = PATH(2.0)

    def residual(q):
        end = ARM.pose(q)
        turn = Rotation.from_matrix(target[:3, :3] @ end[:3, :3].T).as_rotvec()
        return np.r_[weights[0] * (target - end)[:3, 3] / ARM.reach, weights[1] * turn]

    expected = least_squares(residual, FIVE_START, "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15).x
    np.testing.assert_allclose(
        ARM.track(target, FIVE_START, T, weights=weights, tolerance=None).q[-1],
        expected,
        atol=2e-4 if weights[0] < 1 else 1e-5,
    )


def test_weights_change_nothing_where_the_pose_can_be_reached():
    arm, q0 = puma(), torch.tensor(PUMA_START, dtype=torch.float64)
    path = Waypoints([0, 4], arm.pose(torch.stack([q0, q0 + 0.2])))
    plain, weighted = (arm.track(path, q0, T, weights=weights) for weights in (None, (1, 0.001)))
    torch.testing.assert_close(weighted.q, plain.q, rtol=0, atol=1e-7)
    # The end trails its target here, which must not make the orientation give way.
    closer = arm.step(q0, path(0.2), 0.01, weights=(1, 0.001))
    angles = [Rotation.from_matrix(path(0.2)[:3, :3] @ arm.pose(q)[:3, :3].T).magnitude() for q in (q0, closer)]
    assert angles[1] / angles[0] == pytest.approx(np.exp(-0.1), abs=0.01)


def test_a_weight_of_zero_frees_a_coordinate():
    arm, q0 = puma(), PUMA_START
    freed = arm.track(Circle(arm.pose(q0), 0.05, 4.0), q0, T, weights=(1, 0))
    torch.testing.assert_close(freed.q, arm.track(Circle(arm.position(q0), 0.05, 4.0), q0, T).q, rtol=0, atol=1e-7)


def test_the_outstretched_arm_does_not_shake_under_weights():
    """The arm reaches to x = 0.7, where its hand cannot point down as the targets ask."""
    targets, q = ARM.pose(FIVE_START).repeat(5, 1, 1), torch.tensor(FIVE_START, dtype=torch.float64)
    targets[:, :3, 3] = torch.tensor([[x, 0, 0.3] for x in (0.68, 0.699, 0.7001, 0.71, 1.0)])
    for _ in range(150):
        q, before = ARM.step(q, targets, 0.02, weights=(1, 0.001)), q
    assert (q - before).abs().max() < 3e-3
    assert (ARM.position(q)[:, 0] - targets[:, 0, 3].clamp(max=0.7)).abs().max() < 2e-3


def test_speed_limits_slow_the_orientation_first():
    q0 = torch.tensor(PUMA_START, dtype=torch.float64)
    arm = tz.Arm.from_dh(**PUMA, tool=[0, 0, 0.2]).with_limits(max_velocity=0.2)
    target = arm.pose(q0 + torch.tensor([0, 0, 0, 0, 0.5, 0]))
    target[:3, 3] = arm.position(q0)
    plain, weighted = (arm.track(target, q0, [0, 0.3], weights=w, tolerance=None) for w in (None, (1, 0.001)))
    assert weighted.error.max() < 1e-5 < 1e-3 < plain.error.max()
    assert weighted.rotation_error[-1] < 0.48


@pytest.mark.parametrize("weights", [(1, -1), (0, 0), (1, 2, 3), {"pose": 1}, "heavy"])
def test_bad_weights(weights):
    with pytest.raises(tz.InputError, match="weights"):
        ARM.track(PATH, FIVE_START, T, weights=weights)
