"""What `Arm.track` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torchznn.core.results.base import Result, table, to_numpy
from torchznn.core.results.plotting import MAX_LINES, draw_norm, panels, plain

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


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
        names = ("velocity", "position", "target", "error", "rotation_error")
        return pd.concat([joints, table(self.t, "t", {name: getattr(self, name) for name in names})], axis=1)

    def plot(self) -> "Figure":
        """The arm and its path, the joints, and the errors. Of a batch, the first two show the first member."""
        figure, (scene, joints, errors) = panels(1, 3, figsize=(14.4, 4.4))
        self._draw_scene(figure, scene)
        q, limits = to_numpy(_first(self.q)), to_numpy(self.limits)
        for name, curve, bounds in zip(self.joint_names[:MAX_LINES], q.T, limits.T, strict=False):
            (line,) = joints.plot(to_numpy(self.t), curve, linewidth=1.2, label=plain(name).lstrip("_"))
            for bound in bounds[np.abs(curve[:, None] - bounds).min(0) < 0.05]:
                joints.axhline(bound, color=line.get_color(), linestyle=":", linewidth=1)
        dotted = ", near limits dotted" if len(joints.lines) > min(q.shape[1], MAX_LINES) else ""
        joints.set(xlabel="t (s)", ylabel="rad or m", title="Joint positions" + dotted)
        joints.legend(fontsize="x-small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        # An exact start would stretch the scale down to rounding error.
        shown = slice(int(len(self.t) > 2 and self.error[0].max() < 1e-14), None)
        draw_norm(errors, self.t[shown], self.error[shown], "position (m)")
        if self.rotation_error is not None:
            draw_norm(errors, self.t[shown], self.rotation_error[shown], "orientation (rad)")
        errors.set(xlabel="t (s)", title="Distance from the path")
        errors.legend(fontsize="small")
        return figure

    def _draw_scene(self, figure: "Figure", axes: Any) -> None:
        skeleton, path, end = (to_numpy(x) for x in (self.skeleton, _first(self.target), _first(self.position)))
        path, end = (np.pad(x, ((0, 0), (0, 3 - x.shape[1]))) for x in (path, end))
        dims = 2 if self.target.shape[-1] == 2 or np.ptp([*skeleton[..., 2].flat, *path[:, 2]]) < 1e-9 else 3
        if dims == 3:
            axes.remove()
            axes = figure.add_subplot(axes.get_subplotspec(), projection="3d")
            axes.set_zlabel("z (m)")
        for points in skeleton[1:]:
            axes.plot(*points.T[:dims], "o-", color="0.75", linewidth=1, markersize=2)
        axes.plot(*skeleton[0].T[:dims], "o-", color="0.2", linewidth=2.2, markersize=4, label="arm at the start")
        axes.plot(*end.T[:dims], color="C0", linewidth=2.2, label="end")
        axes.plot(*path.T[:dims], "--", color="C1", linewidth=1.2, marker="x", markevery=[0], label="path")
        axes.set(xlabel="x (m)", ylabel="y (m)", title="Arm and path")
        if dims == 3:
            axes.set_box_aspect(None, zoom=0.85)
            axes.tick_params(labelsize="x-small", pad=0)
        axes.set_aspect("equal", adjustable="datalim")
        axes.locator_params(nbins=5)
        axes.legend(fontsize="small", loc="upper left")


def _first(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1, values.shape[-1])[:, 0]
