"""One control period of one arm, in Python's floats.

On a few dozen numbers an operation of NumPy costs as much as thirty of Python's own. So the commonest call, for one
arm without weights, constraints, a network or gradients, has this second form of `Steering`, which takes a quarter of
the time. It gives the same answer or None, and then leaves the call to the general form: that one names every fault
of the input, and solves the rare hard cases.
"""

import math
import struct
from collections.abc import Sequence
from operator import gt, lt, sub, truediv
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dsyrk
from scipy.linalg.lapack import dpotrf, dpotrs

from torchznn.control.arm.geometry.joints import Chain
from torchznn.control.arm.geometry.kinematics import Kinematics
from torchznn.control.arm.geometry.poses import ROUGHNESS
from torchznn.control.arm.servo.least_norm import BLOCK_PIVOTS, ROUNDS
from torchznn.control.arm.servo.velocity_law import DAMPING_PER_ERROR, Rates, task_scale

Floats = Sequence[float]
#: A position, or the first three rows of a pose, row by row.
Flat = Sequence[float]

# Below this 1 + trace, a rotation is so near a half turn that its axis needs the general form.
_LEAST_TRACE = 0.01


def flat_pose(rows: Sequence[Floats]) -> Flat | None:
    """The first three of a pose's four `rows`, or None unless it is rigid."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z), (p, q, r, w) = rows
    # Each column of a rotation is the cross product of the other two. NaN fails the comparison.
    roughness = math.hypot(
        e * i - h * f - a, h * c - b * i - d, b * f - e * c - g,
        f * g - i * d - b, i * a - c * g - e, c * d - f * a - h,
        d * h - g * e - c, g * b - a * h - f, a * e - d * b - i,
        p, q, r, w - 1,
    )  # fmt: skip
    return (a, b, c, x, d, e, f, y, g, h, i, z) if roughness <= ROUGHNESS and a * a + d * d + g * g > 0.5 else None


def flat_twist(pose: Flat, rate: Sequence[Floats]) -> Floats:
    """The linear and the angular velocity of a `pose` whose rows change at `rate`."""
    a, b, c, _, d, e, f, _, g, h, i, _ = pose
    (da, db, dc, vx), (dd, de, df, vy), (dg, dh, di, vz), _ = rate
    wx = d * dg + e * dh + f * di - g * dd - h * de - i * df
    wy = g * da + h * db + i * dc - a * dg - b * dh - c * di
    wz = a * dd + b * de + c * df - d * da - e * db - f * dc
    return vx, vy, vz, wx / 2, wy / 2, wz / 2


def _error(end: Flat, target: Flat) -> Floats | None:
    """As `poses.error`."""
    a, b, c, x, d, e, f, y, g, h, i, z = end
    if len(target) <= 3:
        return [wanted - now for wanted, now in zip(target, (x, y, z), strict=False)]
    A, B, C, X, D, E, F, Y, G, H, I, Z = target
    # A multiple of the quaternion of the rotation from the end to the target.
    w = 1 + A * a + B * b + C * c + D * d + E * e + F * f + G * g + H * h + I * i
    if not w > _LEAST_TRACE:
        return None
    wx = G * d + H * e + I * f - D * g - E * h - F * i
    wy = A * g + B * h + C * i - G * a - H * b - I * c
    wz = D * a + E * b + F * c - A * d - B * e - C * f
    sine = math.hypot(wx, wy, wz)
    angle_per_sine = 2 * math.atan2(sine, w) / sine if sine else 0.0
    return X - x, Y - y, Z - z, wx * angle_per_sine, wy * angle_per_sine, wz * angle_per_sine


class _Link(NamedTuple):
    """A joint's motion, then Rz(turn), a shift by (x, y, z), and Rx by an angle with this cosine and sine."""

    sliding: bool
    turn: float
    x: float
    y: float
    z: float
    cos: float
    sin: float


def _links(kinematics: Kinematics) -> tuple[list[_Link], float]:
    """The chain with each fixed rotation as Rz Rx Rz, whose turns about z join the joints' own; and the last turn."""
    # At q = 0 a joint's own transform is the identity, which leaves the fixed one after it.
    transforms = (kinematics.terms[:, 0] + kinematics.terms[:, 2]).reshape(-1, 4, 4)
    links, carried = [], 0.0
    for index, transform in enumerate(transforms):
        turn = math.atan2(transform[0, 2], -transform[1, 2])
        cos, sin = math.cos(turn), math.sin(turn)
        first, second, third = (np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) @ transform[:3]).tolist()
        sliding = kinematics.sliding is not None and bool(kinematics.sliding[index])
        links.append(_Link(sliding, carried + turn, first[3], second[3], third[3], third[2], -second[2]))
        carried = math.atan2(-first[1], first[0])
    return links, carried


class SingleArm:
    """A float64 chain on the CPU under a given `damping`, which grows with the error if `fed_back`."""

    def __init__(self, chain: Chain, damping: float, fed_back: bool) -> None:
        self.kinematics = kinematics = chain.kinematics(host=True)
        self.square, self._scale = damping**2, task_scale(chain.reach, 6).tolist()
        self.damping_per_error = DAMPING_PER_ERROR if fed_back else 0.0
        self._metrics = {rows: task_scale(chain.reach, rows) ** 2 * ROUNDS for rows in (2, 3, 6)}
        self._diagonals = {rows: np.asfortranarray(np.diag(metric)) for rows, metric in self._metrics.items()}
        self._geometry = self._fingerprint()
        self._base = kinematics.base[0, :3].ravel().tolist()
        links, self._last_turn = _links(kinematics)
        # Plain tuples unpack faster.
        self._links = [tuple(link) for link in links]
        self._pack = struct.Struct(f"{6 * len(links)}d").pack
        self._free = (0,) * len(kinematics.lower)
        self._guesses = [self._free] * ROUNDS

    def _fingerprint(self) -> bytes:
        return self.kinematics.base.tobytes() + self.kinematics.terms.tobytes()

    @property
    def outdated(self) -> bool:
        """Whether the chain's geometry has been overwritten, as by `load_state_dict`."""
        return self._fingerprint() != self._geometry

    def _read(self, q: Floats) -> tuple[Flat, np.ndarray]:
        """The end's pose, and the transposed Jacobian (n, 6)."""
        coupling = self.kinematics.coupling
        angles = q if coupling is None else (np.dot(q, coupling[:-1]) + coupling[-1]).tolist()
        a, b, c, x, d, e, f, y, g, h, i, z = self._base
        axes = []
        for index, (sliding, turn, X, Y, Z, tilt_cos, tilt_sin) in enumerate(self._links):
            axes.append((c, f, i, x, y, z, sliding))
            if sliding:
                Z += angles[index]
            else:
                turn += angles[index]
            cos, sin = math.cos(turn), math.sin(turn)
            a, b = a * cos + b * sin, b * cos - a * sin
            d, e = d * cos + e * sin, e * cos - d * sin
            g, h = g * cos + h * sin, h * cos - g * sin
            x, y, z = x + a * X + b * Y + c * Z, y + d * X + e * Y + f * Z, z + g * X + h * Y + i * Z
            b, c = b * tilt_cos + c * tilt_sin, c * tilt_cos - b * tilt_sin
            e, f = e * tilt_cos + f * tilt_sin, f * tilt_cos - e * tilt_sin
            h, i = h * tilt_cos + i * tilt_sin, i * tilt_cos - h * tilt_sin
        cos, sin = math.cos(self._last_turn), math.sin(self._last_turn)
        end = (
            a * cos + b * sin, b * cos - a * sin, c, x,
            d * cos + e * sin, e * cos - d * sin, f, y,
            g * cos + h * sin, h * cos - g * sin, i, z,
        )  # fmt: skip
        entries: list[float] = []
        for ax, ay, az, ox, oy, oz, sliding in axes:
            if sliding:
                entries += ax, ay, az, 0.0, 0.0, 0.0
            else:
                rx, ry, rz = x - ox, y - oy, z - oz
                entries += ay * rz - az * ry, az * rx - ax * rz, ax * ry - ay * rx, ax, ay, az
        columns = np.ndarray((len(axes), 6), float, self._pack(*entries))
        return end, columns if coupling is None else coupling[:-1].dot(columns)

    def _bounds(self, q: Floats, braking: float, margin: float) -> tuple[Floats, Floats] | None:
        """As `Steering.region`; None if q is not within `margin` of the limits."""
        limits = self.kinematics
        lows, highs = [], []
        for position, lower, upper, speed in zip(
            q, limits.lower.tolist(), limits.upper.tolist(), limits.max_velocity.tolist(), strict=True
        ):
            below, above = lower - position, upper - position
            if not (below < margin and above > -margin):
                return None
            low, high = below * braking, above * braking
            lows.append(-speed if low < -speed else speed if low > speed else low)
            highs.append(speed if high > speed else -speed if high < -speed else high)
        return lows, highs

    def velocity(
        self, q: Floats, target: Flat, twist: Floats | None, home: Floats | None, rates: Rates, margin: float
    ) -> Floats | None:
        """As `Steering.velocity` under the linear law, for q within `margin` of the limits."""
        bounds = self._bounds(q, rates.braking, margin)
        if bounds is None:
            return None
        end, columns = self._read(q)
        error = _error(end, target)
        if error is None:
            return None
        rows, feedback = len(error), rates.feedback
        twist = twist or (0.0,) * rows
        demand = [entry * feedback + twist[j] for j, entry in enumerate(error)]
        if not math.isfinite(sum(demand)):
            return None
        distance = math.hypot(*map(truediv, error, self._scale))
        square = self.square + self.damping_per_error * distance
        columns, v = columns if rows == 6 else columns[:, :rows], np.array(demand)
        if not rates.drift_gain or home is None:
            return self._least_norm(columns, v, *bounds, square)
        preferred = [(goal - now) * rates.drift_gain for goal, now in zip(home, q, strict=True)]
        low, high = ([bound - origin for bound, origin in zip(side, preferred, strict=True)] for side in bounds)
        u = self._least_norm(columns, v - np.dot(preferred, columns), low, high, square)
        return None if u is None else [part + origin for part, origin in zip(u, preferred, strict=True)]

    def _least_norm(
        self, columns: np.ndarray, v: np.ndarray, low: Floats, high: Floats, square: float
    ) -> Floats | None:
        """As `LeastNorm`, with block pivots alone. Each round starts from the sides that it had in the last call."""
        damping = self._metrics[len(v)] * square
        factored = self._guesses[0]
        triangle, rest = self._factor(columns, v, low, high, square, factored)
        if triangle is not None and factored is self._free:
            multiplier = dpotrs(triangle, rest)[0]
            for _ in range(ROUNDS - 1):
                multiplier = dpotrs(triangle, rest + multiplier * damping)[0]
            wanted = columns.dot(multiplier).tolist()
            # The norm grows from round to round, so if the last fits within the nearest bound, none has met any.
            norm = math.hypot(*wanted)
            if max(low) <= -norm and norm <= min(high):
                return wanted
        carried = None
        for index, sides in enumerate(self._guesses):
            for _ in range(BLOCK_PIVOTS):
                if sides != factored:
                    factored = sides
                    triangle, rest = self._factor(columns, v, low, high, square, sides)
                if triangle is None:
                    self._guesses = [self._free] * ROUNDS
                    return None
                multiplier = dpotrs(triangle, rest if carried is None else rest + carried)[0]
                wanted = columns.dot(multiplier).tolist()
                beyond = tuple(map(sub, map(gt, wanted, high), map(lt, wanted, low)))
                if beyond == sides:
                    break
                # A joint on its way from one bound to the other is freed first.
                sides = tuple([new if new * old >= 0 else 0 for new, old in zip(beyond, sides, strict=True)])
                self._guesses[index] = sides = sides if any(sides) else self._free
            else:
                return None
            carried = multiplier * damping
        return [high[j] if side > 0 else low[j] if side else wanted[j] for j, side in enumerate(sides)]

    def _factor(
        self, columns: np.ndarray, v: np.ndarray, low: Floats, high: Floats, square: float, sides: Sequence[int]
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Cholesky's factor of J Jᵀ + D over the free joints, or None, and the velocity that is left to them."""
        if sides is not self._free:
            fixed = [high[j] if side > 0 else low[j] if side else 0.0 for j, side in enumerate(sides)]
            if not math.isfinite(sum(fixed)):
                return None, v
            v = v - np.array(fixed).dot(columns)
            free = [j for j, side in enumerate(sides) if not side]
            columns = columns.take(free, 0) if free else 0 * columns
        triangle, failed = dpotrf(dsyrk(1.0, columns.T, square, self._diagonals[len(v)]))
        return None if failed else triangle, v
