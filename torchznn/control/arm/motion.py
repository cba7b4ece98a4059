"""What `Arm.track` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torchznn.control.arm.figure import draw_joints, draw_scene
from torchznn.core.results.base import Result, table, to_numpy
from torchznn.core.results.plotting import draw_norm, panels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ROUNDING = 1e-14


@dataclass(repr=False, eq=False)
class Motion(Result, kind="control.motion"):
    """The joint trajectory q(t) of an arm on a path.

    Attributes:
        t: the times, (T,).
        q: the joint positions, (T, *batch, n).
        velocity: the joint velocities, (T, *batch, n).
        error: the distance of the end from the path, (T, *batch), measured from `q`.
        rotation_error: the angle between the end and a path of poses, (T, *batch); None for positions.
        position: where the end is, (T, *batch, 2 or 3).
        target: where the path is, shaped like `position`.
        joint_names: one for each joint.
        limits: each joint's lower and upper limit, (2, n).
        skeleton: the origins of the base, the joints and the end at a few times, for the first member of a batch.
        stats: how it was computed.
        max_velocity: each joint's greatest speed, (n,).
        clearance: the least distance of any link from the spheres, (T, *batch); None without spheres.
        spheres: their centres, and their radii with that of the links, (S, 4).

    >>> motion = tz.Arm.planar([1, 1]).track(["1 + t / 10", 1], [0, math.pi / 2], [0, 1, 2])
    >>> list(motion.to_pandas().columns)[:3]
    ['joint1', 'joint2', 'velocity[0]']
    """

    t: Tensor
    q: Tensor
    velocity: Tensor
    error: Tensor
    rotation_error: Tensor | None
    position: Tensor
    target: Tensor
    joint_names: list[str]
    limits: Tensor
    skeleton: Tensor
    stats: dict[str, Any] = field(default_factory=dict)
    max_velocity: Tensor | None = None
    clearance: Tensor | None = None
    spheres: Tensor | None = None

    def __repr__(self) -> str:
        turn = "" if self.rotation_error is None else f" and {self.rotation_error.max().item():.3g} rad"
        return (
            f"Motion(t={self.t[0]:g} to {self.t[-1]:g}, q=<{' x '.join(map(str, self.q.shape))}>, "
            f"largest error {self.error.max().item():.3g} m{turn})"
        )

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each time, with each joint under its name, the velocities, the end, the path and the errors."""
        import pandas as pd

        joints = table(self.t, "t", dict(zip(self.joint_names, self.q.unbind(-1), strict=True)))
        names = ("velocity", "position", "target", "error", "rotation_error", "clearance")
        return pd.concat([joints, table(self.t, "t", {name: getattr(self, name) for name in names})], axis=1)

    def plot(self) -> "Figure":
        """The arm and its path, the errors, and the joints' positions and velocities with their limits.

        Of a batch, the errors show all members and the rest the first.
        """
        figure, (scene, errors, positions, velocities) = panels(2, 2, figsize=(12.0, 8.6), height_ratios=(5, 4))
        spheres = None if self.spheres is None else to_numpy(self.spheres)
        draw_scene(scene, to_numpy(self.skeleton), _first(self.position), _first(self.target), spheres)

        # An exact start would stretch the scale down to rounding error.
        shown = slice(int(len(self.t) > 2 and self.error[0].max() < _ROUNDING), None)
        draw_norm(errors, self.t[shown], self.error[shown], "position (m)")
        if self.rotation_error is not None:
            draw_norm(errors, self.t[shown], self.rotation_error[shown], "orientation (rad)")
        errors.set(xlabel="t (s)", title="Distance from the path")
        errors.legend(fontsize="small")

        t = to_numpy(self.t)
        note = draw_joints(positions, t, _first(self.q), to_numpy(self.limits), self.joint_names)
        positions.set(xlabel="t (s)", ylabel="rad or m", title="Joint positions" + note)
        # Files from before this was stored do not know the speed limits.
        speeds = np.full(len(self.joint_names), np.inf) if self.max_velocity is None else to_numpy(self.max_velocity)
        note = draw_joints(velocities, t, _first(self.velocity), np.stack([-speeds, speeds]), self.joint_names)
        title = "Joint velocities" + ("" if self.max_velocity is None else note)
        velocities.set(xlabel="t (s)", ylabel="rad/s or m/s", title=title)
        velocities.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        return figure


def _first(values: Tensor) -> np.ndarray:
    return to_numpy(values.reshape(len(values), -1, values.shape[-1])[:, 0])
