"""Ready-made paths: a circle, and a spline through waypoints."""

import math
from typing import Any

import torch
from torch import Tensor

from torchznn.control.arm.geometry import poses
from torchznn.control.arm.reading import read_waypoints
from torchznn.core.errors import InputError
from torchznn.core.io.dialect import Dialect
from torchznn.core.io.files import PathLike
from torchznn.core.signals.base import Signal
from torchznn.core.signals.sampled import Sampled
from torchznn.core.tensors import as_tensor, as_times, choice, keep, own_dtype, positive

# An integrator strides over a knot that bends the path by less than this, in metres or radians.
_SMOOTH = 1e-8


class Circle(Signal):
    """A circle through `start`, run once in each period, from rest to rest.

    With the phase φ = 2π sin²(π·s / 2), where s is the share of the period gone, the offset from the start is
    radius · (cos φ − 1) along the plane's first axis and radius · sin φ along its second.

    Args:
        start: a position (*batch, 2) or (*batch, 3), or a pose (*batch, 4, 4), whose orientation is held.
        radius: in metres.
        period: in seconds.
        plane: two of the base's axes, such as "xy" or "zx"; or two directions (2, 3), of which the second is
            made perpendicular to the first.

    >>> from torchznn.control.arm import Circle
    >>> Circle([1.0, 0.0], radius=0.2, period=10)(5.0).round(decimals=6).tolist()
    [0.6, 0.0]
    """

    traceable = False
    start: Tensor
    directions: Tensor

    smooth = True

    def __init__(self, start: Any, radius: float, period: float, plane: Any = "xy") -> None:
        origin = as_tensor(start, "start", real=True)
        super().__init__(origin.shape, own_dtype(start), origin.device, name="The path")
        rows = poses.split_shape(origin.shape, "start")[2]
        dims = min(rows, 3)
        self.period, directions = positive(period, "period"), origin.new_zeros(2, *origin.shape)
        for direction, axis in zip(directions, _plane_axes(plane, dims).to(origin), strict=True):
            (direction[..., 3] if rows == 6 else direction)[..., :dims] = positive(radius, "radius") * axis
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


def _plane_axes(plane: Any, dims: int) -> Tensor:
    """Two perpendicular unit vectors, (2, dims)."""
    if isinstance(plane, str):
        names = ["xy", "yx"] if dims == 2 else ["xy", "yx", "xz", "zx", "yz", "zy"]
        plane = [[float(name == axis) for name in "xyz"[:dims]] for axis in choice(plane, "plane", names)]
    directions = as_tensor(plane, "plane", torch.float64, real=True).detach()
    if directions.shape != (2, dims) or torch.linalg.matrix_rank(directions) < 2:
        raise InputError(f"plane must be like 'xy', or two independent directions (2, {dims}); got {plane!r:.80}.")
    axes, triangle = torch.linalg.qr(directions.T)
    return (axes * triangle.diagonal().sign()).T


class Waypoints(Signal):
    """A cubic spline through positions or poses, with its slopes limited so that it does not overshoot.

    Each coordinate stays between its values at the two nearest waypoints, so the path rests between equal ones.
    Orientations follow a spline of unit quaternions, limited likewise. The velocity is continuous.

    Args:
        times: (T,), increasing.
        points: positions (T, *batch, 2) or (T, *batch, 3), or poses (T, *batch, 4, 4).

    >>> from torchznn.control.arm import Waypoints
    >>> Waypoints([0, 2], [[0, 0], [1, 4]])(1.0).tolist()
    [0.5, 2.0]
    """

    traceable = False
    points: Tensor
    slopes: Tensor

    smooth = True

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
        spline = Sampled(times, values, name="The path")
        # Not a buffer, so that it stays in float64.
        self.times = as_times(times).to(values.device)
        self.span, self.max_step = spline.span, spline.max_step
        slopes, chords = spline.jet(self.times)[1], values.diff(dim=0) / _column(self.times.diff(), values)
        shift = _limit(slopes[..., :3, None], chords[..., :3, None])[..., 0]
        keep(self, "points", values)
        keep(self, "slopes", torch.cat([shift, _limit(slopes[..., 3:], chords[..., 3:])], -1))

    @classmethod
    def read(
        cls,
        path: PathLike,
        duration: float = 10.0,
        *,
        sep: str | None = None,
        decimal: str | None = None,
        header: int | str | None = "infer",
        encoding: str | None = None,
        sheet: int | str | None = None,
    ) -> "Waypoints":
        """The path through the rows of a table.

        Args:
            path: the file, of any format that `Recording.read` takes.
            duration: the time over which the rows are spread evenly, if they have no column of times.
            sep: the character between cells, if the file is not to decide; " " is any run of spaces.
            decimal: likewise the decimal mark, "." or ",".
            header: likewise the row of names, from 0 and without blank lines, or None if there is none.
            encoding: that of text which is not UTF-8 or UTF-16, such as "cp1252".
            sheet: a workbook's sheet, by name or by number from 0; the first by default.
        """
        return cls(*read_waypoints(path, duration, Dialect(sep, decimal, header, encoding, sheet)))

    def values(self, t: Tensor) -> Tensor:
        return self.jet(t)[0]

    def jet(self, t: Tensor) -> tuple[Tensor, Tensor]:
        times = self.times.to(t.device)
        after = torch.searchsorted(times, t.contiguous(), right=True).clamp(1, len(times) - 1)
        value, rate = _hermite(times, self.points, self.slopes, after - 1, after, t)
        if not self.is_pose:
            return value, rate
        (position, p), (velocity, dp) = value.split([3, 4], -1), rate.split([3, 4], -1)
        spin = p[..., :1] * dp[..., 1:] - dp[..., :1] * p[..., 1:] + torch.linalg.cross(p[..., 1:], dp[..., 1:])
        R = poses.from_quaternion(p)
        turning = torch.linalg.cross((2 * spin / p.square().sum(-1, keepdim=True))[..., None], R, dim=-2)
        return poses.make_pose(R, position), torch.nn.functional.pad(
            torch.cat([turning, velocity[..., None]], -1), (0, 0, 0, 1)
        )


def corners(path: Signal) -> list[float]:
    """The knots at which a spline passes from one cubic to a notably different one; none for other paths.

    A step that ends on each takes a fraction of the work of steps that find them by trial and error.
    """
    if not isinstance(path, Waypoints | Sampled):
        return []
    times = torch.as_tensor(path.times, device=path.device)
    inner = torch.arange(len(times), device=path.device)[1:-1]
    with torch.no_grad():
        values, slopes = (part.reshape(len(times), -1) for part in path.jet(times))
        value, slope = _hermite(times, values, slopes, inner - 1, inner + 1, times[inner])
        bends = (value - values[inner]).abs() + (slope - slopes[inner]).abs() * times.diff()[1:, None]
    return times[inner][(bends > _SMOOTH).any(1)].tolist()


def _column(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.to(like.dtype).view(-1, *[1] * (like.ndim - 1))


def _hermite(
    times: Tensor, values: Tensor, slopes: Tensor, first: Tensor, last: Tensor, t: Tensor
) -> tuple[Tensor, Tensor]:
    """The value and the slope at each `t` of the cubic between the knots numbered `first` and `last`."""
    began, start, slope = times[first], values[first], slopes[first]
    width, elapsed = _column(times[last] - began, values), _column(t - began, values)
    x, lead = elapsed / width, (values[last] - start) / width - slope
    cubic = slopes[last] - slope - 2 * lead
    square = lead - cubic
    return start + elapsed * (slope + x * (square + x * cubic)), slope + x * (2 * square + 3 * x * cubic)


def _limit(slopes: Tensor, chords: Tensor) -> Tensor:
    """Slopes (T, ..., k) cut to three times the chords on both sides, and to zero where they oppose one."""
    sides = torch.stack([torch.cat([chords[:1], chords]), torch.cat([chords, chords[-1:]])])
    along, size = (sides * slopes).sum(-1, keepdim=True).amin(0), slopes.square().sum(-1, keepdim=True)
    return slopes * (3 * along / size.where(size > 0, 1)).clamp(0, 1)
