import copy
import math

import numpy as np
import pytest
import torch

import torchznn as tz
from tests.control.arm.robots import mixed
from torchznn.control.arm import Circle, Network, Waypoints
from torchznn.control.arm.geometry import poses
from torchznn.control.arm.servo.period import Periods

ARM, Q0 = tz.Arm(), torch.tensor([0.3, 0.8, 0.9], dtype=torch.float64)


def loop(arm, path, stop, steps, **options):
    q, t = Q0, torch.arange(steps, dtype=torch.float64) * stop / steps
    for target, velocity in zip(path(t), path.derivative(t), strict=True):
        q = arm.step(q, target, stop / steps, velocity, home=Q0, **options)
    return q


@pytest.mark.parametrize(
    "network", [None, Network("gnn"), Network("znn"), Network("znn", derivative=False), Network("nnn")]
)
def test_steps_converge_to_the_tracked_motion(network):
    arm, path = ARM.with_limits(max_velocity={"joint3": 0.1}), Circle(ARM.position(Q0)[:2], 0.2, 2.0)
    options = {"network": network, "drift_gain": 2.0}
    expected, gaps = arm.track(path, Q0, [0, 0.5], tolerance=None, **options).q[-1], []
    for steps in (100, 200):
        gaps.append((loop(arm, path, 0.5, steps, **copy.deepcopy(options)) - expected).norm())
    assert gaps[0] < 5e-3
    assert gaps[0] / gaps[1] == pytest.approx(2, abs=0.2)


def test_a_network_with_any_activation_is_stepped_too():
    path = Circle(ARM.position(Q0), 0.2, 2.0)
    linear, written = (loop(ARM, path, 0.3, 15, network=Network("nnn", activation=F)) for F in (None, lambda e: 1 * e))
    torch.testing.assert_close(linear, written, rtol=0, atol=1e-7)


def test_a_pose_takes_its_velocity_in_both_forms():
    path = Waypoints([0, 1], ARM.pose(torch.stack([Q0, Q0 + 0.1])))
    target, rate = path.jet(torch.zeros(1, dtype=torch.float64))
    q = ARM.step(Q0, target[0], 1e-3, rate[0])
    assert torch.equal(q, ARM.step(Q0, target[0], 1e-3, poses.twist(target, rate)[0]))
    assert (ARM.pose(q) - path(1e-3)).abs().max() < 1e-6


@pytest.mark.parametrize("dt", [1e-3, 0.5])
def test_no_period_breaks_a_limit(dt):
    arm, q = ARM.with_limits(-1, 1, 2), torch.rand(50, 3, dtype=torch.float64) * 2 - 1
    targets = 3 * torch.randn(50, 2)
    for _ in range(20):
        q, before = arm.step(q, targets, dt, feedback=1000), q
        assert q.abs().max() <= 1 + 1e-15
        assert (q - before).abs().max() <= 2 * dt + 1e-15
    assert arm.step([1.005, 0, 0], [0, 3], dt)[0] < 1.005


def test_the_outstretched_arm_stands_still():
    q = Q0
    for _ in range(400):
        q, before = ARM.step(q, [3.3, 0], 0.01), q
    assert (q - before).abs().max() < 1e-6
    assert ARM.position(q).tolist() == pytest.approx([3, 0, 0], abs=1e-6)


def test_gradients_and_their_values_agree_with_the_plain_route():
    arm, target = ARM.with_limits(max_velocity={"joint1": 0.1}), ARM.pose(Q0 + 0.1)
    q = Q0.clone().requires_grad_()
    torch.testing.assert_close(arm.step(q, target, 0.01).detach(), arm.step(Q0, target, 0.01), rtol=0, atol=1e-12)
    assert torch.autograd.gradcheck(lambda q: arm.step(q, target, 0.01), [q])
    assert torch.autograd.gradcheck(lambda q: arm.step(q, ARM.pose(Q0), 0.01), [q], atol=1e-4)


def test_it_sees_a_change_of_limits_or_dtype():
    arm = tz.Arm()
    arm.step(Q0, [2, 0], 0.1)
    arm.max_velocity[:] = 0.01
    assert (arm.step(Q0, [2, 0], 0.1) - Q0).abs().max() == pytest.approx(1e-3)
    assert arm.float().step(Q0, [2, 0], 0.1).dtype == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": [0, 1.6, 0]}, "joint2 at 1.6"),
        ({"q": [0, math.nan, 0]}, "q must be finite"),
        ({"target": [math.nan, 0]}, "target must be finite"),
        ({"velocity": [math.inf, 0]}, "velocity must be finite"),
        ({"velocity": [0, 0, 0]}, r"velocity must have the shape \(2,\)"),
        ({"dt": 0}, "dt must be"),
        ({"drift_gain": 1}, "home"),
        ({"network": "znn"}, "Network"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        ARM.with_limits(upper=1.5).step(**{"q": Q0, "target": [2, 0], "dt": 0.01, **arguments})


def test_a_large_batch_steps_as_its_members_do():
    arm = tz.Arm().with_limits(max_velocity=2.0)
    q = torch.randn(100, 3, dtype=torch.float64)
    target = arm.position(q + 0.2)
    together = arm.step(q, target, 0.01)
    for member in (0, 50, 99):
        torch.testing.assert_close(together[member], arm.step(q[member], target[member], 0.01))


@pytest.mark.parametrize("rows", [2, 3, 6])
@pytest.mark.parametrize("speed", [math.inf, 0.5])
def test_one_arm_in_floats_steps_as_a_batch_does(rows, speed, monkeypatch):
    arm, random = mixed().with_limits(-1.0, 1.0, speed), np.random.default_rng(rows)
    q, home = torch.tensor(random.uniform(-1.005, 1.005, (2, 60, 6)))
    targets = arm.pose(q + torch.tensor(random.normal(size=(60, 6)) * 10 ** random.uniform(-4, 0, (60, 1))))
    targets, velocities = targets if rows == 6 else targets[:, :rows, 3], 0.1 * random.normal(size=(60, rows))
    options = {"drift_gain": 1.0 * (rows != 3), "feedback": 20.0 * (rows != 2)}
    together = arm.step(q, targets, 0.01, velocities, home=home, **options)
    general, calls = Periods.general, []
    monkeypatch.setattr(Periods, "general", lambda *arguments: calls.append(1) or general(*arguments))
    for i in range(60):
        alone = arm.step(q[i].numpy(), targets[i], 0.01, velocities[i].tolist(), home=home[i], **options)
        torch.testing.assert_close(alone, together[i], rtol=0, atol=1e-10)
    assert len(calls) < 10


def test_it_sees_geometry_that_is_loaded_and_a_period_that_changes():
    arm, other = tz.Arm(), tz.Arm.planar([0.5, 1.5, 1])
    arm.step(Q0, [2, 0], 0.1)
    arm.load_state_dict(other.state_dict())
    for dt in (0.1, 0.1, 0.03):
        torch.testing.assert_close(arm.step(Q0, [2, 0], dt), other.step(Q0[None], [2, 0], dt)[0])


@pytest.mark.parametrize("entry", [(0, 0), (3, 1), (1, 3)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_pose_that_is_not_finite_is_refused(entry, value):
    target = ARM.pose(Q0)
    target[entry] = value
    with pytest.raises(tz.InputError, match="target must be finite"):
        ARM.step(Q0, target, 0.01)
