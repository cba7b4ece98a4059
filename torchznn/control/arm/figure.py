"""The panels of a `Motion`'s figure. Each shows one arm, from NumPy arrays with time first."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchznn.core.results.plotting import MAX_LINES, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A limit is drawn if a joint comes within this share of the panel's range of it. Farther ones would flatten the curves.
_NEAR_LIMIT = 0.5
_MARGIN = 1.08
_MERIDIANS = 17
_BESIDE: dict[str, Any] = {"loc": "upper right", "bbox_to_anchor": (0.05, 1), "frameon": False}


def draw_joints(axes: "Axes", t: np.ndarray, curves: np.ndarray, limits: np.ndarray, names: Sequence[str]) -> str:
    """Draw `curves` (T, n), and those of their `limits` (2, n) that are in sight. Returns a note on them."""
    curves, limits = curves[:, :MAX_LINES], limits[:, :MAX_LINES]
    sight = _NEAR_LIMIT * max(np.ptp(curves), 1e-9)
    drawn = 0
    for index, (name, curve, bounds) in enumerate(zip(names, curves.T, limits.T, strict=False)):
        (line,) = axes.plot(t, curve, linewidth=1.4, label=plain(name).lstrip("_"))
        for bound in bounds[np.abs(curve[:, None] - bounds).min(0) < sight]:
            # Dashes that begin at different places keep the joints that share a limit apart.
            axes.axhline(bound, color=line.get_color(), linestyle=(1.5 * index, (3, 4)), linewidth=1.2)
            drawn += 1
    if drawn:
        return ", with near limits dashed"
    return ", far from all limits" if np.isfinite(limits).any() else ", without limits"


def draw_scene(
    axes: Any, skeleton: np.ndarray, end: np.ndarray, path: np.ndarray, spheres: np.ndarray | None
) -> "Axes":
    """Draw the arm at a few times (S, k, 3), its `end` and its `path`, with all axes to one scale.

    An arm that stays in a plane of the base is drawn in that plane, and any other in new 3D axes, which are returned.
    """
    position_only = path.shape[1] == 2
    path, end = (np.pad(x, ((0, 0), (0, 3 - x.shape[1]))) for x in (path, end))
    spheres = np.zeros((0, 4)) if spheres is None else spheres
    points = np.concatenate([skeleton.reshape(-1, 3), path, end])
    # The base's origin may lie outside the plane in which the joints and the end move.
    flat = np.ptp(np.concatenate([skeleton[:, 1:].reshape(-1, 3), path]), axis=0) < 1e-9
    hidden = 2 if position_only or flat[2] else int(flat.argmax()) if flat.any() else None
    shown = [axis for axis in range(3) if axis != hidden]
    if hidden is None:
        figure, place = axes.figure, axes.get_subplotspec()
        axes.remove()
        axes = figure.add_subplot(place, projection="3d", computed_zorder=False)
        _draw_balls(axes, spheres)
    else:
        _draw_discs(axes, spheres[:, shown], spheres[:, 3] ** 2 - (spheres[:, hidden] - end[0, hidden]) ** 2)

    for joints in skeleton[1:]:
        axes.plot(*joints.T[shown], "o-", color="0.75", linewidth=1, markersize=2)
    axes.plot(*skeleton[0].T[shown], "o-", color="0.2", linewidth=2.2, markersize=4, label="arm at the start")
    axes.plot(*end.T[shown], color="C0", linewidth=2.2, label="end")
    axes.plot(*path.T[shown], "--", color="C1", linewidth=1.2, marker="x", markevery=[0], label="path")
    axes.set(title="Arm and path", **{f"{name}label": f"{'xyz'[i]} (m)" for name, i in zip("xyz", shown, strict=False)})
    if hidden is None:
        _frame_in_a_cube(axes, np.concatenate([points, *(spheres[:, :3] + sign * spheres[:, 3:] for sign in (-1, 1))]))
    else:
        axes.set_aspect("equal", adjustable="datalim")
    axes.locator_params(nbins=5)
    axes.legend(fontsize="small", **({"loc": "best"} if hidden is not None else _BESIDE))
    return axes


def _frame_in_a_cube(axes: Any, points: np.ndarray) -> None:
    middle, half = (points.min(0) + points.max(0)) / 2, _MARGIN * np.ptp(points, axis=0).max() / 2
    axes.set(**{f"{name}lim": (center - half, center + half) for name, center in zip("xyz", middle, strict=True)})
    axes.set_box_aspect((1, 1, 1), zoom=0.92)
    axes.set_proj_type("ortho")
    axes.tick_params(labelsize="x-small", pad=0)


def _draw_discs(axes: "Axes", centers: np.ndarray, squared_radii: np.ndarray) -> None:
    """Where the spheres cut the plane."""
    angles = np.linspace(0, 2 * np.pi, 4 * _MERIDIANS)
    for index, ((x, y), radius) in enumerate(zip(centers, squared_radii.clip(0) ** 0.5, strict=True)):
        label = None if index else "obstacles"
        axes.fill(x + radius * np.cos(angles), y + radius * np.sin(angles), color="C3", alpha=0.3, lw=0, label=label)


def _draw_balls(axes: Any, spheres: np.ndarray) -> None:
    around, down = np.meshgrid(np.linspace(0, 2 * np.pi, _MERIDIANS), np.linspace(0, np.pi, _MERIDIANS))
    unit = np.stack([np.cos(around) * np.sin(down), np.sin(around) * np.sin(down), np.cos(down)])
    for index, sphere in enumerate(spheres):
        surface = sphere[:3, None, None] + sphere[3] * unit
        axes.plot_surface(*surface, color="C3", alpha=0.3, linewidth=0, label=None if index else "obstacles")
