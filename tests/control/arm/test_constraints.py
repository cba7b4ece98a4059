"""The user's inequalities against cvxpy, and spheres against clearances measured point by point."""

import math

import cvxpy as cp
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import torchznn as tz
from tests.control.arm.robots import mixed
from torchznn.control.arm import Circle, Spheres
from torchznn.control.arm.geometry.spheres import approach, clearance_gradients

ARM, Q0 = tz.Arm.planar([1, 1, 1, 1]), torch.tensor([0.3, 0.9, 0.3, 1.8], dtype=torch.float64)
T = torch.linspace(0, 2, 41, dtype=torch.float64)
PATH = Circle(ARM.position(Q0)[:2], 0.3, 2.0)
# In the way of the second link.
SPHERES = Spheres([[0.7, 0.85], [5.0, 5.0]], [0.2, 1.0], link_radius=0.05)


def measured_clearance(q, center=0.7 + 0.85j, distance=0.25):
    """From 2,001 points along each link of the planar arm."""
    joints = np.pad(np.exp(1j * np.cumsum(q.numpy(), -1)).cumsum(-1), ((0, 0), (1, 0)))
    points = joints[:, :-1, None] + np.diff(joints)[..., None] * np.linspace(0, 1, 2001)
    return np.abs(points - center).min((1, 2)) - distance


def test_a_step_solves_the_quadratic_program():
    arm, random = tz.Arm.planar([1] * 7).with_limits(max_velocity=0.6), np.random.default_rng(0)
    u, J, v, G, h = cp.Variable(7), *(cp.Parameter(shape) for shape in ((2, 7), 2, (9, 7), 9))
    program = cp.Problem(cp.Minimize(cp.sum_squares(u)), [J @ u == v, G @ u <= h, cp.abs(u) <= 0.6])
    active = 0
    for _ in range(40):
        q, inside, rows = random.uniform(0.3, 0.9, 7), random.uniform(-0.59, 0.59, 7), random.normal(size=(9, 7))
        rows[8] = 3 * rows[0]
        sides = rows @ inside + np.r_[0, random.uniform(0, 0.3, 7), 0]
        J.value, G.value, h.value = arm.jacobian(q)[:2].numpy(), rows, sides
        v.value = J.value @ inside
        program.solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
        units = 10.0 ** random.integers(-6, 6, 9)
        given = (units[:, None] * rows, units * sides)
        found = arm.step(
            q, arm.position(q)[:2], 1.0, v.value, damping=1e-4, constraints=lambda _, c=given: c
        ) - torch.tensor(q)
        np.testing.assert_allclose(found, u.value, atol=2e-5)
        active += (rows @ u.value > sides - 1e-7).sum()
    assert active > 80


def elbow_in_torch(q):
    """The second joint's origin stays below y = 0.35."""
    return torch.stack([q[0].cos(), *[0 * q[0]] * 3])[None], 20 * (0.35 - q[:1].sin())


def elbow_in_math(q):
    return [[math.cos(q[0]), 0, 0, 0], [1, 1, 1, 1]], [20 * (0.35 - math.sin(q[0])), math.inf]


@pytest.mark.parametrize(("constraint", "method"), [(elbow_in_torch, "auto"), (elbow_in_math, "auto")])
def test_a_function_of_q_holds_along_the_path(constraint, method):
    assert ARM.track(PATH, Q0, T).q[:, 0].sin().max() > 0.4
    motion = ARM.track(PATH, Q0, T, constraints=constraint, method=method)
    assert 0.35 - 1e-3 < motion.q[:, 0].sin().max() < 0.35 + 1e-8
    assert motion.error.max() < 1e-6


@pytest.mark.parametrize("constraint", [elbow_in_torch, elbow_in_math])
def test_a_batch_is_constrained_as_its_members_are(constraint):
    q = Q0 + torch.tensor([[0.0], [0.05], [0.057]])
    together = ARM.step(q, [0.0, 3.0], 0.01, constraints=[constraint, SPHERES])
    alone = torch.stack([ARM.step(member, [0.0, 3.0], 0.01, constraints=(SPHERES, constraint)) for member in q])
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"method": "dopri5"}, {"drift_gain": 5.0}, {"network": "znn"}], ids=str)
def test_the_links_keep_clear_of_a_sphere(options):
    t = T[:21] if options else T
    assert measured_clearance(ARM.track(PATH, Q0, t).q).min() < -0.02
    motion = ARM.track(PATH, Q0, t, constraints=SPHERES, rtol=1e-7, **options)
    clearance = measured_clearance(motion.q)
    assert -1e-6 < clearance.min() < 1e-3
    np.testing.assert_allclose(motion.clearance, clearance, atol=1e-6)
    assert motion.error.max() < 1e-5


def test_a_motion_with_spheres_is_drawn_and_saved():
    motion = ARM.track(PATH, Q0, T[:5], constraints=SPHERES)
    pyplot.close(motion.plot())
    motion.save("motion.npz")
    assert tz.load("motion.npz").to_pandas()["clearance"].tolist() == motion.clearance.tolist()


def test_steps_keep_clear_and_lead_out_of_a_sphere():
    q, visited = Q0, []
    for t in torch.arange(130, dtype=torch.float64) / 100:
        q = ARM.step(q, PATH(t), 0.01, PATH.derivative(t), constraints=SPHERES)
        visited.append(q)
    assert -1e-3 < measured_clearance(torch.stack(visited)).min() < 1e-3
    grown = Spheres([0.7, 0.85], 0.3)
    for _ in range(40):
        q = ARM.step(q, PATH(1.3), 0.01, constraints=grown)
    assert measured_clearance(q[None], distance=0.3) > -1e-4


def test_the_rates_of_clearances_on_any_chain():
    arm, table = mixed(), torch.tensor([[0.3, 0.3, 0.3, 0.1], [0.8, 0.2, 0.5, 0.2]], dtype=torch.float64)
    chain, q = arm.kinematics(host=False), torch.linspace(-0.2, 0.5, 6, dtype=torch.float64)
    expected = torch.func.jacrev(lambda q: approach(chain.frames(q[None]), table).clearance.flatten())(q)
    frames = chain.frames(q[None])
    torch.testing.assert_close(clearance_gradients(chain, frames, approach(frames, table))[0], expected)


def test_the_panda_swings_its_elbow_past_a_sphere(robots):
    arm, q0 = robots["panda"]
    path, spheres = Circle(arm.pose(q0), 0.12, 4.0, "yx"), Spheres([-0.12, 0.17, 0.63], 0.08, link_radius=0.06)
    assert arm.clearance(arm.track(path, q0, 2 * T).q, spheres).min() < -0.003
    motion = arm.track(path, q0, 2 * T, constraints=spheres)
    assert -1e-7 < motion.clearance.min() < 1e-3
    assert max(motion.error.max(), motion.rotation_error.max()) < 1e-6
    pyplot.close(motion.plot())


def test_a_path_through_a_sphere_is_reported_or_skirted():
    start = ARM.position(Q0)[:2]
    line, spheres = (
        tz.as_signal(lambda t: start - t * torch.tensor([0, 0.5])),
        Spheres(start - torch.tensor([-0.06, 0.4]), 0.1),
    )
    with pytest.raises(tz.SolverError, match="sphere 0 is in its way") as caught:
        ARM.track(line, Q0, T, constraints=spheres)
    assert caught.value.partial.t[-1] <= caught.value.time < 0.7
    assert ARM.track(line, Q0, T / 2, constraints=spheres, tolerance=None, rtol=1e-6).clearance.min() > -1e-5


def test_constraints_that_contradict_the_limits_are_reported():
    arm = ARM.with_limits(max_velocity=1.0)

    def forward(q):
        return torch.tensor([-1.0, 0, 0, 0]), -2 * q[0]

    with pytest.raises(tz.SolverError, match="No joint velocity meets") as caught:
        arm.track(ARM.position(Q0), Q0, T, constraints=forward, tolerance=None)
    assert caught.value.time == pytest.approx(math.log(0.5 / 0.3) / 2, abs=0.02)
    with pytest.raises(tz.SolverError, match="No joint velocity meets"):
        arm.step(Q0 + 0.5, [1, 1], 0.01, constraints=forward)


def test_gradients_reach_a_sphere_and_a_constraints_own_tensors():
    def step(radius, ceiling):
        constraints = [Spheres([0.95, 0.88], radius), lambda q: (-torch.eye(4)[3], ceiling - q[3])]
        return ARM.step(Q0, [0.0, 3.0], 0.01, constraints=constraints)

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.21, 1.81)]
    assert all(part.abs().max() > 1e-3 for part in torch.autograd.functional.jacobian(step, tuple(inputs)))
    assert torch.autograd.gradcheck(step, inputs, fast_mode=True)


def test_a_gradient_through_an_opaque_constraint_is_refused():
    q = Q0.clone().requires_grad_()
    with pytest.raises(tz.InputError, match="hides q from autograd"):
        ARM.step(q, [0.0, 3.0], 0.01, constraints=elbow_in_math)
    with pytest.raises(tz.InputError, match="hides q from autograd"):
        ARM.track(PATH, q, T[:2], constraints=elbow_in_math)


def test_constraints_on_another_device_and_in_float32(device):
    arm = tz.Arm.planar([1, 1, 1, 1]).to(device, torch.float32)
    q0 = Q0.to(device, torch.float32)
    motion = arm.track(Circle(arm.position(q0)[:2], 0.3, 2.0), q0, T[:22], constraints=[SPHERES, elbow_in_torch])
    assert (motion.clearance.dtype, motion.clearance.device.type) == (torch.float32, device)
    assert measured_clearance(motion.q.cpu().double()).min() > -1e-3
    assert motion.error.max() < 1e-3


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (Spheres([0.5, 0.15], 0.1), "q0 puts link 1.* inside sphere 0"),
        ((np.eye(4), np.ones(4)), "a function of q"),
        (lambda q: q, "must return the pair"),
        (lambda q: (np.eye(3), np.ones(3)), r"G of shape \(c, 4\)"),
        (lambda q: (np.eye(4), np.full(4, np.nan)), "not finite"),
    ],
)
def test_bad_constraints(constraints, message):
    with pytest.raises(tz.InputError, match=message):
        ARM.track(PATH, Q0, T, constraints=constraints)


@pytest.mark.parametrize(("centers", "radii"), [([1.0], 1), ([[0, 0, 1]], [1, 2]), ([0, 1], -1), ([0, math.inf], 1)])
def test_bad_spheres(centers, radii):
    with pytest.raises(tz.InputError, match="centers|radii"):
        Spheres(centers, radii)
