"""Choosing where an arm starts, and where its circle lies, when the settings leave that open."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchznn.control.arm import Arm, Circle, Spheres
from torchznn.control.arm.geometry import poses
from torchznn.control.arm.servo.weights import LEADING, relative_weights
from torchznn.core.tensors import positive

_CANDIDATES = 96
# Candidates lie in this middle share of each joint's range.
_MIDDLE = 0.7
_PLANES = ("xy", "yx", "xz", "zx", "yz", "zy")
_RADII = (0.1, 0.05, 0.02, 0.01, 0.005)
# A circle is rehearsed in this many periods, each of which removes the error left by the last.
_PERIODS = 100
_DEADBEAT = 1e6
# The rehearsal succeeds if its error stays below this share of the radius, and below this many radians.
_MISS = 0.005
# Speed is kept in reserve, since the rehearsal is coarse.
_SPEED_SHARE = 0.8
# More room to the limits than this share of a joint's range counts for nothing more.
_AMPLE_ROOM = 0.2
# A singular value below this is zero everywhere, as a planar arm has some.
_LEAST_AGILITY = 1e-3


class Surroundings(NamedTuple):
    """The arguments of `Arm.track` that bear on what the arm can do."""

    weights: Any = None
    constraints: Spheres | None = None


def _ranges(arm: Arm) -> tuple[Tensor, Tensor]:
    """The limits, or half a turn to each side of their middle."""
    middle = (arm.lower / 2 + arm.upper / 2).nan_to_num(0, 0, 0).clamp(arm.lower, arm.upper)
    return arm.lower.maximum(middle - math.pi), arm.upper.minimum(middle + math.pi)


def _candidates(arm: Arm, seed: int) -> Tensor:
    low, high = _ranges(arm)
    shares = torch.rand(_CANDIDATES, len(low), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return low + (high - low) * (0.5 + _MIDDLE * (shares.to(low) - 0.5))


def _merit(arm: Arm, q: Tensor, rows: int, spheres: Spheres | None) -> Tensor:
    """(B,), higher for postures q (B, n) far from limits and singularities, above ground, and outside the spheres."""
    low, high = _ranges(arm)
    room = (torch.minimum(q - arm.lower, arm.upper - q) / (high - low)).nan_to_num(1.0).amin(1).clamp(0, _AMPLE_ROOM)
    agility = (torch.linalg.svdvals(arm.jacobian(q)[:, :rows]) + _LEAST_AGILITY).log().sum(1)
    heights = arm.kinematics(host=False).frames(q)[:, 2, 3::4] / arm.reach
    above_ground = 4 * heights[:, -1].clamp(max=0.25) + 100 * heights.amin(1).clamp(max=0)
    merit = agility + (room + _LEAST_AGILITY).log() + above_ground
    return merit if spheres is None else merit.where(arm.clearance(q, spheres) >= 0, -math.inf)


def start_on(arm: Arm, target: Tensor, surroundings: Surroundings, seed: int) -> Tensor:
    """Of many postures, each driven to the `target`, the best that gets there."""
    unhurried, q = arm.with_limits(max_velocity=5.0), _candidates(arm, seed)
    for _ in range(200):
        q = unhurried.step(q, target, 0.05, **surroundings._asdict())
    error = poses.error(arm.pose(q), target.expand(len(q), *target.shape))
    missed = (error * _leading(surroundings.weights, error)).norm(dim=1)
    return q[(_merit(arm, q, error.shape[1], surroundings.constraints) - 1e6 * missed).argmax()]


def _leading(weights: Any, error: Tensor) -> Tensor:
    """1 for each coordinate of the `error` that must be met, else 0."""
    shares = relative_weights(weights, error.shape[1]) or [1.0] * error.shape[1]
    return error.new_tensor([float(share >= LEADING) for share in shares])


def _planes(arm: Arm, q: Tensor) -> list[Any]:
    """The planes to try. An arm whose end moves in one plane has only that, which need not be one of the base's."""
    motions = arm.jacobian(q)[:, :3].mT.flatten(0, 1)
    _, values, directions = torch.linalg.svd(motions.T @ motions)
    if values[2] > _LEAST_AGILITY**2 * values[0]:
        return list(_PLANES)
    across = int(directions[2].abs().argmax())
    if directions[2, across].abs() > 1 - 1e-12:
        return [plane for plane in _PLANES if "xyz"[across] not in plane]
    return [directions[:2], directions[:2].flip(0)]


def _rehearse(arm: Arm, q: Tensor, circle: Circle, radius: float, surroundings: Surroundings) -> tuple[Tensor, Tensor]:
    """For each start q (B, n), the largest error on its circle as a share of what is allowed, and the least merit."""
    dt = circle.period / _PERIODS
    targets = circle(dt * torch.arange(_PERIODS + 1, dtype=torch.float64))
    careful = arm.with_limits(max_velocity=_SPEED_SHARE * arm.max_velocity)
    postures = [q]
    for target in targets[1:]:
        postures.append(careful.step(postures[-1], target, dt, feedback=_DEADBEAT, **surroundings._asdict()))
    visited = torch.cat(postures)
    error = poses.error(arm.pose(visited), targets.flatten(0, 1))
    error = error * _leading(surroundings.weights, error)
    miss = torch.maximum(error[:, :3].norm(dim=1) / radius, error[:, 3:].norm(dim=1)) / _MISS
    merit = _merit(arm, torch.cat(postures[::10]), error.shape[1], None).view(-1, len(q)).amin(0)
    clear = _merit(arm, q, error.shape[1], surroundings.constraints) > -math.inf
    return miss.view(-1, len(q)).amax(0).where(clear, math.inf), merit


def start_and_circle(
    arm: Arm,
    q0: Any,
    radius: float | None,
    plane: Any,
    period: float,
    hold_orientation: bool,
    surroundings: Surroundings,
    seed: int,
) -> tuple[Tensor, Circle]:
    """A start and a circle through its end, where `q0`, the `radius` and the `plane` may each be left open.

    Circles are rehearsed from many postures at once, the largest first and in the xy plane first. The first that
    can be drawn is taken, with its best posture. If none can, it is the one that came closest, and `track` says why.
    """

    def circle_from(q: Tensor, radius: float, plane: Any) -> Circle:
        return Circle(arm.pose(q) if hold_orientation else arm.position(q), radius, period, plane)

    given = None if q0 is None else arm.as_joints(q0, "q0")
    if given is not None and radius is not None and plane is not None:
        return given, circle_from(given, radius, plane)
    candidates = _candidates(arm, seed)
    starts = candidates if given is None else given.reshape(-1, given.shape[-1])
    closest = None
    for size, place in _choices(radius, [plane] if plane is not None else _planes(arm, candidates)):
        miss, merit = _rehearse(arm, starts, circle_from(starts, size, place), size, surroundings)
        best = merit.where(miss <= 1, -math.inf).argmax() if (miss <= 1).any() else miss.argmin()
        q, missed = (starts[best], float(miss[best])) if given is None else (given, float(miss.max()))
        if missed <= 1:
            return q, circle_from(q, size, place)
        if closest is None or (size == closest[2] and missed < closest[0]):
            closest = missed, q, size, place
    assert closest is not None
    return closest[1], circle_from(*closest[1:])


def _choices(radius: float | None, planes: list[Any]) -> Iterator[tuple[float, Any]]:
    radii = _RADII if radius is None else (positive(radius, "radius"),)
    return ((size, plane) for size in radii for plane in planes)
