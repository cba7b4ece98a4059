import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import torchznn as tz
from torchznn.control.arm import Circle, Joint, Waypoints
from torchznn.control.arm.geometry import poses

JOINTS = [
    Joint("mount", "fixed", (0.1, 0, 0.2), (0.3, 0.2, 0.1)),
    Joint("a", xyz=(0, 0.2, 0.1), rpy=(1, 0, 0.5), axis=(0, 0, -1), lower=-2, upper=2),
    Joint("b", "prismatic", (0.3, 0, 0), (0, 0.4, 0), (1, 2, 2)),
    Joint("c", xyz=(0, 0, 0.4), axis=(0, 1, 0), lower=-1, upper=3, max_velocity=4, mimic=("a", -2, 0.5)),
    Joint("d", xyz=(0.2, 0.1, 0), rpy=(0, -1, 2), axis=(1, 1, 0)),
    Joint("tip", "fixed", (0, 0, 0.1), (0.5, 0, 0)),
]


def naive_pose(a, b, d):
    pose = np.eye(4)
    for joint, q in zip(JOINTS, (0, a, b, 0.5 - 2 * a, d, 0), strict=True):
        origin, move, axis = np.eye(4), np.eye(4), np.array(joint.axis) / np.linalg.norm(joint.axis)
        origin[:3, :3], origin[:3, 3] = Rotation.from_euler("xyz", joint.rpy).as_matrix(), joint.xyz
        if joint.kind == "prismatic":
            move[:3, 3] = axis * q
        else:
            move[:3, :3] = Rotation.from_rotvec(axis * q).as_matrix()
        pose = pose @ origin @ move
    return pose


def test_planar_arm_has_its_closed_form():
    q = torch.randn(2, 5, 3, dtype=torch.float64)
    end = (torch.tensor([1.0, 0.5, 2.0]) * torch.exp(1j * q.cumsum(-1))).sum(-1)
    position = tz.Arm.planar([1, 0.5, 2]).position(q)
    torch.testing.assert_close(position, torch.stack([end.real, end.imag, 0 * end.real], -1), rtol=0, atol=1e-14)


def test_every_kind_of_joint_matches_a_naive_product():
    arm, q = tz.Arm(JOINTS), [0.3, -0.7, 1.1]
    assert arm.joint_names == ["a", "b", "d"]
    assert (arm.lower[0], arm.upper[0], arm.max_velocity[0]) == (-1.25, 0.75, 2)
    np.testing.assert_allclose(arm.pose(q), naive_pose(*q), atol=1e-14)
    for column, step in zip(arm.jacobian(q).T, 1e-6 * np.eye(3), strict=True):
        after, before = naive_pose(*q + step), naive_pose(*q - step)
        turn = Rotation.from_matrix(after[:3, :3] @ before[:3, :3].T).as_rotvec()
        np.testing.assert_allclose(column, np.r_[(after - before)[:3, 3], turn] / 2e-6, atol=1e-8)


@pytest.mark.parametrize("host", [False, True])
def test_the_rate_of_the_jacobian_matches_a_difference(host):
    arm, (q, velocity) = tz.Arm(JOINTS), torch.randn(2, 4, 3, dtype=torch.float64)
    expected = (arm.jacobian(q + 1e-6 * velocity) - arm.jacobian(q - 1e-6 * velocity)) / 2e-6
    chain = arm.kinematics(host)
    q, velocity = (x.numpy() if host else x for x in (q, velocity))
    rate = chain.jacobian(*chain.twist_rates(*chain.twists(chain.frames(q)), velocity), 6)
    np.testing.assert_allclose(rate, expected, atol=1e-8)


@pytest.mark.parametrize("angle", [0, 1e-12, 1, 3, math.pi - 1e-9, math.pi])
def test_the_rotation_error_is_exact_at_every_angle(angle):
    axes = np.r_[np.eye(3), Rotation.random(5, 0).apply([1, 0, 0])]
    start = Rotation.random(8, 1)
    end, target = (
        poses.make_pose(torch.from_numpy(turn.as_matrix()), torch.zeros(3, dtype=torch.float64))
        for turn in (start, Rotation.from_rotvec(angle * axes) * start)
    )
    error = poses.error(end, target)[:, 3:].numpy()
    sign = np.sign((error * axes).sum(1, keepdims=True)) if angle == math.pi else 1
    np.testing.assert_allclose(sign * error, angle * axes, atol=1e-14)


def test_paths_pass_through_their_points_and_know_their_derivatives():
    turns = Rotation.from_rotvec(np.outer([0, 1.5, 3, 4.5, 6], [0.6, 0, 0.8])) * Rotation.random(1, 0)
    points = poses.make_pose(torch.from_numpy(turns.as_matrix()), torch.randn(5, 3, dtype=torch.float64))
    spline, circle = Waypoints(range(5), points), Circle(points[0], 0.2, 2.0, "zx")
    torch.testing.assert_close(spline(range(5)), points)
    t = torch.linspace(0.1, 3.9, 8, dtype=torch.float64)
    for path in (spline, circle):
        torch.testing.assert_close(path.derivative(t), (path(t + 1e-6) - path(t - 1e-6)) / 2e-6, rtol=0, atol=1e-7)
    assert poses.twist(*spline.jet(t))[:, 3:].norm(dim=1).sub(1.5).abs().max() < 0.05
    centre = points[0, :3, 3] - torch.tensor([0, 0, 0.2], dtype=torch.float64)
    assert (circle(t)[:, :3, 3] - centre).norm(dim=1).sub(0.2).abs().max() < 1e-14


def test_waypoints_do_not_overshoot_and_rest_between_equal_ones():
    times = torch.tensor([0, 2, 2.5, 3, 9, 9.5], dtype=torch.float64)
    places = times.new_tensor([[3, 0, 3], [3, 0, 1], [4, 1, 0], [5, 1, 0], [5, 1, 0], [6, 2, 1]])
    turns = Rotation.from_rotvec(np.outer([0, 0.1, 1, 1.5, 1.5, 0], [0.6, 0, 0.8]))
    path = Waypoints(times, poses.make_pose(torch.from_numpy(turns.as_matrix()), places))
    for k in range(5):
        between = path(torch.linspace(times[k], times[k + 1], 50, dtype=torch.float64))
        inside = between[:, :3, 3].clamp(places[k : k + 2].amin(0), places[k : k + 2].amax(0))
        torch.testing.assert_close(between[:, :3, 3], inside, rtol=0, atol=1e-14)
    torch.testing.assert_close(path([4.0, 7.0]), path([3.0, 3.0]), rtol=0, atol=1e-14)
    torch.testing.assert_close(path.derivative(times[1:-1] - 1e-10), path.derivative(times[1:-1] + 1e-10))


@pytest.mark.parametrize("member", [(2,), (4, 4)])
def test_gradients_reach_a_batch_of_waypoints(member):
    def path(q):
        points = tz.Arm().pose(q)
        with torch.device("meta"):
            return Waypoints([0, 1, 3, 4], points if member == (4, 4) else points[..., :2, 3])([0.5, 3.5])

    q = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(path(q)[:, 1], path(q[:, 1]))
    assert torch.autograd.gradcheck(path, [q], fast_mode=True)


def test_with_limits_leaves_the_original_alone():
    arm = tz.Arm()
    other = arm.with_limits(lower=-1, upper={"joint3": 2}, max_velocity=[1, 2, 3])
    assert other.lower.tolist() + other.upper.tolist()[1:] == [-1, -1, -1, math.inf, 2]
    assert arm.lower.isinf().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.Arm.planar([1, -1]), "length must be a positive"),
        (lambda: tz.Arm.planar([]), "joints that move"),
        (lambda: tz.Arm().pose([0, 0]), "each of the 3 joints"),
        (lambda: tz.Arm().with_limits(lower={"elbow": 0}), "joint1, joint2, joint3"),
        (lambda: tz.Arm().with_limits(lower=1, upper=0), "joint1 has lower 1"),
        (lambda: tz.Arm().with_limits(max_velocity=[1, 2]), "1 number or 3"),
        (lambda: Circle([1, 0], 0.1, 1, "xz"), "plane must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()
