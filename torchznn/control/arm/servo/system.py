"""An arm on a path as a system that `solve` runs."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.control.arm.geometry import poses
from torchznn.control.arm.geometry.backend import Array, lightest, on_host, to_tensor
from torchznn.control.arm.motion import Motion
from torchznn.control.arm.paths import corners
from torchznn.control.arm.servo.estimator import Network
from torchznn.control.arm.servo.reachability import Watch
from torchznn.control.arm.servo.velocity_law import Reading, Steerings
from torchznn.core.errors import SolverError
from torchznn.core.linalg import Factor
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Flow, Settings, Step
from torchznn.core.ode.solve import System
from torchznn.core.signals.base import Signal
from torchznn.core.tensors import Rows, broadcast_batches
from torchznn.zeroing.laws.law import newton_slopes

_SNAPSHOTS = 10
# A network that lags J† by far more than the tolerances need not be held to them; the joints are.
_LAGGING_WEIGHT = 1e-3
# Joints times members times output times that are measured at once.
_BLOCK = 2**16


class Tracking(System):
    """The state (B, ·) holds q and, with a network, its X. The batch is flattened until the report.

    A `tolerance` has a `Watch` look on, so it goes with feedback and no network.
    """

    def __init__(self, steerings: Steerings, path: Signal, network: Network | None, tolerance: float | None) -> None:
        super().__init__()
        self.steerings, self.path, self.network, self.tolerance = steerings, path, network, tolerance

    def initial_state(self, y0: Tensor, t0: Tensor) -> Tensor:
        batch, self.member, _ = poses.split_shape(self.path.shape, "The path")
        self.batch = broadcast_batches(q0=y0.shape[:-1], path=batch)
        self.home = q = y0.expand(*self.batch, -1).reshape(-1, y0.shape[-1])
        if self.network is None:
            return q
        steering = self.steerings[q]
        A = steering.augment(steering.read(q, self.targets(t0[None])[0][0]).J)
        return torch.cat([q, Factor(A).pinv.flatten(1)], 1)

    def targets(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The path (S, B, *member) and its velocity (S, B, rows) at the times (S,)."""
        t = t.to(self.path.device)
        value, rate = self.path.jet(t)
        self.path.require_finite(t, value)
        padding = [1] * (len(self.batch) + len(self.member) - len(self.path.shape))
        value, rate = (
            part.to(self.home)
            .reshape(len(t), *padding, *self.path.shape)
            .expand(len(t), *self.batch, *self.member)
            .reshape(-1, *self.member)
            for part in (value, rate)
        )
        if value.ndim == 3:
            poses.require_rigid(value, "the path")
        return value.unflatten(0, (len(t), -1)), poses.twist(value, rate).unflatten(0, (len(t), -1))

    def steer(self, target: Tensor, twist: Tensor, state: Tensor, home: Tensor) -> tuple[Reading, Array]:
        """The reading and q'."""
        target, twist, state, home = lightest(target, twist, state, home)
        steering, joints = self.steerings[state], home.shape[1]
        X = None if self.network is None else state[:, joints:].reshape(len(state), -1, steering.rows)
        # A trial step that overflows is the integrator's to reject.
        with np.errstate(all="ignore"):
            reading = steering.read(state[:, :joints], target)
            return reading, steering.velocity(reading, twist, home, X)

    def rate(self, frame: tuple[Tensor, Tensor, Tensor], state: Tensor, slopes: str = "exact") -> Tensor:
        time, target, twist = frame
        reading, velocity = self.steer(target, twist, state, self.home)
        if self.network is None:
            return to_tensor(velocity)
        steering = self.steerings[velocity]
        A = to_tensor(steering.augment(reading.J))
        A_rate = to_tensor(steering.augmented_rate(reading, velocity)) if self.network.derivative else None
        X = state[:, velocity.shape[1] :].unflatten(1, (-1, steering.rows))
        return torch.cat([to_tensor(velocity), self.network.rate(time, A, A_rate, X, slopes).flatten(1)], 1)

    def evolve(self, state: Tensor, t: Tensor, settings: Settings) -> Any:
        try:
            return self.measure(t, *integrate(_Flow(self, float(t[-1])), state, t, settings))
        except SolverError as error:
            error.partial = self.measure(t[: len(error.partial)], error.partial, {"method": settings.method})
            raise

    def measure(self, t: Tensor, states: Tensor, stats: dict[str, Any]) -> Motion:
        steering, joints = self.steerings.tensors, self.home.shape[1]
        chain = steering.kinematics
        # The integrator keeps to the limits only to its tolerance.
        q = states[..., :joints].clamp(chain.lower, chain.upper)
        rows, dims = Rows(len(t)), min(steering.rows, 3)
        length = math.ceil(_BLOCK / self.home.numel())
        for times, inside, state in zip(t.split(length), q.split(length), states.split(length), strict=True):
            target, twist = (part.flatten(0, 1) for part in self.targets(times))
            state = torch.cat([inside, state[..., joints:]], 2).flatten(0, 1)
            reading, velocity = self.steer(target, twist, state, self.home.repeat(len(times), 1))
            parts = [velocity, reading.frames[:, :dims, -1], reading.error]
            rows.add(torch.cat(list(map(to_tensor, parts)), 1).view(len(times), *self.batch, -1))
        velocity, position, shift, turn = rows.result().split([joints, dims, dims, steering.rows - dims], -1)
        origins = chain.frames(q[:: math.ceil(len(t) / _SNAPSHOTS), 0].detach())[:, :3, 3::4].mT
        return Motion(
            t=t,
            q=q.view(len(t), *self.batch, joints),
            velocity=velocity,
            error=shift.norm(dim=-1),
            rotation_error=turn.norm(dim=-1) if steering.rows == 6 else None,
            position=position,
            target=position + shift,
            joint_names=list(steering.joint_names),
            limits=torch.stack([chain.lower, chain.upper]),
            skeleton=torch.nn.functional.pad(origins, (0, 0, 1, 0)),
            stats=stats,
        )


class _Flow(Flow):
    def __init__(self, system: Tracking, stop: float) -> None:
        super().__init__(system.rate, 1)
        self.system, self.watch, self._corners = system, None, corners(system.path)
        self._latest: tuple[float, Tensor, Tensor] | None = None
        if system.tolerance is not None:
            self.watch = Watch(system.steerings.host, self._look, system.tolerance, stop)

    def frames(self, t: Tensor) -> Sequence[Any]:
        targets, twists = self.system.targets(t)
        self._latest = float(t[-1]), targets[-1], twists[-1]
        return list(zip(t.unbind(), targets.unbind(), twists.unbind(), strict=True))

    def norm(self, x: Tensor) -> Tensor:
        if self.system.network is None or self.system.network.derivative:
            return super().norm(x)
        joints = self.system.home.shape[1]
        return torch.maximum(super().norm(x[:, :joints]), _LAGGING_WEIGHT * super().norm(x[:, joints:]))

    def linearize(self, frames: Sequence[Any], points: Tensor, cautious: bool) -> Sequence[Tensor]:
        return self.jacobians(functools.partial(self.system.rate, slopes=newton_slopes(cautious)), frames, points)

    def restart(self, t: float, y: Tensor) -> None:
        self._latest = None
        self._aim(t)
        if self.watch:
            self.watch.restart(t, y)

    def accept(self, step: Step) -> None:
        self._aim(step.end)
        if self.watch:
            self.watch(step)

    def _aim(self, time: float) -> None:
        """Have the next step end no later than the next corner, not counting one that rounding has left ahead."""
        index = bisect.bisect(self._corners, time + 1e-10 + 8 * math.ulp(time))
        self.max_step = self._corners[index] - time if index < len(self._corners) else math.inf

    def _look(self, time: float, state: Tensor) -> tuple[Reading, np.ndarray]:
        # A step's last stage lies at its end, and on the near side of any jump there.
        if self._latest is None or not math.isclose(time, self._latest[0], rel_tol=1e-12, abs_tol=1e-12):
            target, twist = (part[0] for part in self.system.targets(state.new_tensor([time], dtype=torch.float64)))
        else:
            _, target, twist = self._latest
        q = on_host(state)[:, : self.system.home.shape[1]]
        return self.system.steerings.host.read(q, on_host(target)), on_host(twist)
