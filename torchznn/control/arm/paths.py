"""Ready-made paths: a circle, and a spline through waypoints."""

import math
from typing import Any

import torch
from torch import Tensor

from torchznn.control.arm import poses
from torchznn.core.errors import InputError
from torchznn.core.sampled import Sampled
from torchznn.core.signals import Signal
from torchznn.core.tensors import as_tensor, choice, keep, own_dtype, positive


class Circle(Signal):
    """A circle through `start`, run once in each period, from rest to rest.

    With the phase φ = 2π sin²(π·s / 2), where s is the share of the period gone, the offset from the start is
    radius · (cos φ − 1) along the plane's first axis and radius · sin φ along its second.

    Args:
        start: a position (*batch, 2) or (*batch, 3), or a pose (*batch, 4, 4), whose orientation is held.
        radius: in metres.
        period: in seconds.
        plane: two of the base's axes, such as "xy" or "zx".

    >>> from torchznn.control.arm import Circle
    >>> Circle([1.0, 0.0], radius=0.2, period=10)(5.0).round(decimals=6).tolist()
    [0.6, 0.0]
    """

    traceable = False
    start: Tensor
    directions: Tensor

    def __init__(self, start: Any, radius: float, period: float, plane: str = "xy") -> None:
        origin = as_tensor(start, "start", real=True)
        super().__init__(origin.shape, own_dtype(start), origin.device, name="The path")
        rows = poses.split_shape(origin.shape, "start")[2]
        planes = ["xy", "yx"] if rows == 2 else ["xy", "yx", "xz", "zx", "yz", "zy"]
        self.period, directions = positive(period, "period"), origin.new_zeros(2, *origin.shape)
        for direction, axis in zip(directions, choice(plane, "plane", planes), strict=True):
            (direction[..., 3] if rows == 6 else direction)[..., "xyz".index(axis)] = positive(radius, "radius")
        self.max_step = self.period / 8
        keep(self, "start", origin)
        keep(self, "directions", directions)

    def breakpoints(self, start: float, stop: float) -> list[float]:
        """The acceleration jumps where one lap ends and the next begins."""
        return [lap * self.period for lap in range(math.ceil(start / self.period), math.ceil(stop / self.period))]

    def values(self, t: Tensor) -> Tensor:
        return self.jet(t)[0]

    def jet(self, t: Tensor) -> tuple[Tensor, Tensor]:
        half = (t % self.period * (math.pi / self.period)).to(self.start.dtype).view(-1, *[1] * len(self.shape))
        phase, speed = math.pi * (1 - half.cos()), math.pi**2 / self.period * half.sin()
        (first, second), cos, sin = self.directions, phase.cos(), phase.sin()
        return self.start + first * (cos - 1) + second * sin, (second * cos - first * sin) * speed


class Waypoints(Signal):
    """A cubic spline through positions or poses. Orientations follow a spline of unit quaternions.

    Args:
        times: (T,), increasing.
        points: positions (T, *batch, 2) or (T, *batch, 3), or poses (T, *batch, 4, 4).

    >>> from torchznn.control.arm import Waypoints
    >>> Waypoints([0, 2], [[0, 0], [1, 4]])(1.0).tolist()
    [0.5, 2.0]
    """

    traceable = False

    def __init__(self, times: Any, points: Any) -> None:
        values = as_tensor(points, "points", real=True)
        if values.ndim < 2:
            raise InputError(f"points must hold one waypoint for each time; got shape {tuple(values.shape)}.")
        super().__init__(values.shape[1:], own_dtype(points), values.device, name="The path")
        self.is_pose = poses.split_shape(self.shape, "Each waypoint")[2] == 6
        if self.is_pose:
            poses.require_rigid(values.reshape(-1, 4, 4), "each waypoint")
            turns = poses.to_quaternion(values.reshape(-1, 4, 4)[:, :3, :3]).view(*values.shape[:-2], 4)
            turns = turns / turns.norm(dim=-1, keepdim=True)
            # p and −p are the same rotation; neighbours on the same side turn the short way.
            flips = 1 - 2 * ((turns[1:] * turns[:-1]).sum(-1, keepdim=True) < 0)
            values = torch.cat([values[..., :3, 3], torch.cat([turns[:1], turns[1:] * flips.cumprod(0)])], -1)
        self.spline = Sampled(times, values, name="The path")
        self.span, self.max_step = self.spline.span, self.spline.max_step

    def values(self, t: Tensor) -> Tensor:
        return self.jet(t)[0]

    def jet(self, t: Tensor) -> tuple[Tensor, Tensor]:
        value, rate = self.spline.jet(t)
        if not self.is_pose:
            return value, rate
        (position, p), (velocity, dp) = value.split([3, 4], -1), rate.split([3, 4], -1)
        spin = p[..., :1] * dp[..., 1:] - dp[..., :1] * p[..., 1:] + torch.linalg.cross(p[..., 1:], dp[..., 1:])
        R = poses.from_quaternion(p)
        turning = torch.linalg.cross((2 * spin / p.square().sum(-1, keepdim=True))[..., None], R, dim=-2)
        return poses.make_pose(R, position), torch.nn.functional.pad(
            torch.cat([turning, velocity[..., None]], -1), (0, 0, 0, 1)
        )
