"""Telling when an arm has lost its path, or cannot get to it, and why."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchznn.control.arm.servo.velocity_law import Reading, Steering
from torchznn.core.errors import SolverError
from torchznn.core.ode.flow import Step

# An arm on its way to the path must come this much closer within `_PATIENCE` time constants: those of the feedback
# or, if that is longer, the time that a typical joint needs for `_STRIDE` radians.
_PROGRESS = 0.99
_PATIENCE = 5.0
_STRIDE = 0.1
# No arm moves this many lengths, or radians, in a second; an error that does so is a jump of the path.
_JUMP_SPEED = 1e4


class Watch:
    """Looks at each accepted step and raises `SolverError` when a member of the batch cannot follow its path.

    It judges the exact law with feedback, under which only a limit or a singularity can make an error grow or stall.
    A large error is no fault by itself, since the arm may start off the path and the path may jump.
    `look(time, state)` gives the reading and the path's velocity there, on the host.
    """

    error: np.ndarray
    best: np.ndarray
    improved: np.ndarray
    on_path: np.ndarray

    def __init__(
        self,
        steering: Steering,
        look: Callable[[float, Tensor], tuple[Reading, np.ndarray]],
        tolerance: float,
        stop: float,
    ) -> None:
        self.steering, self.look, self.tolerance, self.stop = steering, look, tolerance, stop
        self.rate = min(steering.feedback, np.median(steering.kinematics.max_velocity) / _STRIDE)

    def restart(self, time: float, state: Tensor) -> None:
        self._begin(time, _distance(self.look(time, state)[0]))

    def __call__(self, step: Step) -> None:
        reading, twist = self.look(step.end, step.y)
        before, error = self.error, _distance(reading)
        if (error - before).max() > max(self.tolerance / 2, _JUMP_SPEED * (step.end - step.start)):
            self._begin(step.end, error)
        self.error = error
        closer = error < _PROGRESS * self.best
        self.best[closer], self.improved[closer] = error[closer], step.end
        self.on_path |= error <= self.tolerance
        idle = (step.end - self.improved) * self.rate
        stalled = idle >= (1 if step.end >= self.stop else _PATIENCE)
        failed = (error > self.tolerance) & (self.on_path | stalled)
        if failed.any():
            raise self._failure(step, int(np.where(failed, error, 0).argmax()), reading, twist)

    def _begin(self, time: float, error: np.ndarray) -> None:
        """Where the path starts or jumps, a member that is off it may take its time to get there."""
        self.error, self.best, self.on_path = error, error.copy(), error <= self.tolerance
        self.began, self.improved = time, np.full(len(error), time)

    def _errors(self, step: Step, share: float) -> np.ndarray:
        state = torch.stack([part * share**power for power, part in enumerate(step.coefficients)]).sum(0)
        return _distance(self.look(step.start + share * (step.end - step.start), state)[0])

    def _failure(self, step: Step, member: int, reading: Reading, twist: np.ndarray) -> SolverError:
        who = f"Arm {member} of the flattened batch" if len(self.error) > 1 else "The arm"
        if self.on_path[member]:
            low, high = 0.0, 1.0
            for _ in range(20):
                middle = (low + high) / 2
                low, high = (low, middle) if self._errors(step, middle)[member] > self.tolerance else (middle, high)
            time = step.start + low * (step.end - step.start)
            what = f"cannot follow the path from t = {time:.6g}, where its error passes {self.tolerance:g}"
        else:
            time = self.began
            what = f"cannot get to the path from t = {time:.6g}; its error stalls at {self.error[member]:.3g}"
        return SolverError(
            f"{who} {what}: {self._cause(member, reading, twist)}. Change the path or the start, or "
            "set tolerance to None to follow it as closely as the arm can.",
            time,
        )

    def _cause(self, member: int, reading: Reading, twist: np.ndarray) -> str:
        steering = self.steering
        velocity = steering.velocity(reading, twist, reading.q)[member]
        low, high = (bound[member] for bound in steering.bounds(reading.q))
        held, fast = (velocity <= low) | (velocity >= high), abs(velocity) >= steering.kinematics.max_velocity
        causes = []
        for kind, chosen in (("position", held & ~fast), ("velocity", fast)):
            if names := [steering.joint_names[index] for index in np.flatnonzero(chosen)]:
                causes.append(f"the {kind} limit holds {', '.join(names)}")
        least = np.linalg.svd(reading.J[member] / steering.scale[:, None], compute_uv=False)[-1]
        if not causes or least < 0.1:
            causes.append("the path is out of reach, or near a singularity")
        return "; ".join(causes)


def _distance(reading: Reading) -> np.ndarray:
    """The larger of the distance and the angle to the target, (B,)."""
    error = reading.error
    return np.maximum(np.linalg.norm(error[:, :3], axis=1), np.linalg.norm(error[:, 3:], axis=1))
