"""The control law that `Arm.track` integrates and `Arm.step` samples."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchznn.control.arm.geometry import poses
from torchznn.control.arm.geometry.backend import Array, length, library, like
from torchznn.control.arm.geometry.joints import Chain
from torchznn.control.arm.servo.least_norm import ROUNDS, LeastNorm
from torchznn.core.tensors import positive

#: A joint moves toward a limit no faster than this, in 1/s, times its distance from it.
BRAKING = 50.0
# Pulling at a target out of reach would otherwise shake the outstretched arm from side to side.
_DAMPING_PER_ERROR = 0.1


@dataclass(frozen=True)
class Tuning:
    """The arguments of the same names of `Arm.track` and `Arm.step`; `dt` is 0 in continuous time."""

    feedback: float
    damping: float
    drift_gain: float
    dt: float = 0.0


class Reading(NamedTuple):
    """The arm at q (B, n) against its target."""

    q: Array
    frames: Array
    twists: tuple[Array, Array]
    J: Array
    error: Array


class Steering:
    """q' = the least-norm solution of J q' = v + feedback·error within the limits, for a task of `rows` coordinates.

    It works on NumPy arrays if `host` is set, and else on tensors. With a period, each rate is replaced by the
    one that has the same effect when it is held for that long, so no rate can overshoot.
    """

    def __init__(self, chain: Chain, rows: int, tuning: Tuning, host: bool) -> None:
        self.kinematics, self.joint_names, self.rows = chain.kinematics(host), chain.joint_names, rows
        rates = positive(tuning.feedback, "feedback", zero=True), positive(tuning.drift_gain, "drift_gain", zero=True)
        self.feedback, self.drift_gain, self.braking = (
            -math.expm1(-rate * tuning.dt) / tuning.dt if tuning.dt else rate for rate in (*rates, BRAKING)
        )
        # Distances count in arm lengths, so that `damping` means the same for an arm of any size.
        scale = np.array([chain.reach] * min(rows, 3) + [1.0] * (rows - 3))
        self.scale = like(scale, self.kinematics.base)
        self._metric = like(np.diag(scale**2 * ROUNDS)[None], self.scale)
        self._damping = self._metric * positive(tuning.damping, "damping") ** 2
        self._solve = LeastNorm()

    def read(self, q: Array, target: Array) -> Reading:
        frames = self.kinematics.frames(q)
        twists = self.kinematics.twists(frames)
        J = self.kinematics.jacobian(*twists, self.rows)
        return Reading(q, frames, twists, J, poses.error(frames[:, :, -4:], target))

    def demand(self, reading: Reading, twist: Array | None) -> Array:
        """The velocity that the end should have."""
        return reading.error * self.feedback if twist is None else twist + reading.error * self.feedback

    def velocity(self, reading: Reading, twist: Array | None, home: Array, X: Array | None = None) -> Array:
        """q', through the exact pseudoinverse, or through a network's estimate X of `augment`(J)†."""
        v, J, damping = self.demand(reading, twist), reading.J, self._damping
        preferred = (home - reading.q) * self.drift_gain if self.drift_gain else None
        if X is not None:
            preferred = self._through_network(J, X, v, preferred)
            v = _apply(J, preferred)
        if self.feedback:
            damping = damping + self._metric * (_DAMPING_PER_ERROR * length(reading.error / self.scale))[:, None]
        return self._solve(J, v, preferred, *self.bounds(reading.q), damping)

    def bounds(self, q: Array) -> tuple[Array, Array]:
        """The least and the greatest velocity that each joint may have at q."""
        xp, limits = library(q), self.kinematics
        fastest, slowest = limits.max_velocity, -limits.max_velocity
        low, high = (limits.lower - q) * self.braking, (limits.upper - q) * self.braking
        return xp.minimum(xp.maximum(low, slowest), fastest), xp.minimum(xp.maximum(high, slowest), fastest)

    def augment(self, J: Array) -> Array:
        """[J, √D], which has full rank at every q, and whose pseudoinverse holds the damped inverse of J."""
        xp = library(J)
        return xp.concatenate([J, xp.broadcast_to(self._damping**0.5, (len(J), self.rows, self.rows))], 2)

    def augmented_rate(self, reading: Reading, velocity: Array) -> Array:
        xp = library(velocity)
        rates = self.kinematics.jacobian(*self.kinematics.twist_rates(*reading.twists, velocity), self.rows)
        return xp.concatenate([rates, xp.broadcast_to(self._damping * 0, (len(rates), self.rows, self.rows))], 2)

    def _through_network(self, J: Array, X: Array, v: Array, preferred: Array | None) -> Array:
        """The rounds of `LeastNorm` without limits. What damping leaves over is read from X, so its lag stays."""
        total = rest = v if preferred is None else v - _apply(J, preferred)
        leftover = self._damping**0.5 @ X[:, -self.rows :]
        for _ in range(ROUNDS - 1):
            total = rest + _apply(leftover, total)
        u = _apply(X[:, : -self.rows], total)
        return u if preferred is None else u + preferred


class Steerings:
    """One law in its two forms; `steerings[q]` is the one for arrays like q."""

    def __init__(self, chain: Chain, rows: int, tuning: Tuning) -> None:
        self.host, self.tensors = (Steering(chain, rows, tuning, host) for host in (True, False))

    def __getitem__(self, q: Array) -> Steering:
        return self.host if isinstance(q, np.ndarray) else self.tensors


def _apply(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[:, :, None])[:, :, 0]
