"""Arms on the command line: the three-link arm under each network, and a user's arm on a user's path."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor

from torchznn.control.arm import Arm, Circle, Network, Waypoints
from torchznn.control.arm.geometry import poses
from torchznn.core.results.plotting import draw_norm, panels, plain
from torchznn.core.signals.base import Signal
from torchznn.core.tensors import count, positive
from torchznn.experiments.runtime.config import build
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.experiments.runtime.schema import Settings

_CANDIDATES = 64


@dataclass(kw_only=True)
class ComparisonSettings(Settings):
    lengths: list[float]
    q0: Any
    radius: float
    duration: float
    points: int
    gain: Any
    feedback: float
    networks: dict[str, Any]


@dataclass(kw_only=True)
class LimitSettings:
    lower: Any
    upper: Any
    max_velocity: Any


@dataclass(kw_only=True)
class CircleSettings:
    radius: float
    plane: Any
    laps: int
    hold_orientation: bool


@dataclass(kw_only=True)
class TrackSettings:
    feedback: float
    damping: float
    drift_gain: float
    tolerance: float | None


@dataclass(kw_only=True)
class NetworkSettings:
    model: str | None
    gain: Any
    regularization: float
    power: int
    derivative: bool


@dataclass(kw_only=True)
class FollowSettings(Settings):
    urdf: str | None
    end_link: str | None
    root_link: str | None
    q0: Any
    limits: LimitSettings
    waypoints: str | None
    circle: CircleSettings
    duration: float
    points: int
    control: TrackSettings
    network: NetworkSettings


def _network(node: Any, **arguments: Any) -> Network:
    settings: dict[Any, Any] = {**arguments, **node, "_target_": "torchznn.control.arm.Network"}
    return build(OmegaConf.create(settings))


def _times(start: float, stop: float, points: int) -> Tensor:
    return torch.linspace(start, stop, count(points, "points", 2), dtype=torch.float64)


def compare_networks(config: ComparisonSettings, run: Run) -> Metrics:
    settings: Any = OmegaConf.to_container(config, resolve=True)
    arm, q0, duration = (
        Arm.planar(settings["lengths"]).to(run.device),
        settings["q0"],
        positive(config.duration, "duration"),
    )
    path = Circle(arm.position(q0)[..., :2], config.radius, duration)
    t = _times(0, duration, config.points)
    metrics: Metrics = {}
    figure, (paths, errors) = panels(1, 2, figsize=(10.5, 4.2))
    for name, node in config.networks.items():
        if node is None:
            continue
        network = _network(node, gain=config.gain)
        with run.progress(name) as progress:
            # One look at whether the path is within reach serves all networks.
            checked: dict[str, Any] = {"tolerance": None} if metrics else {}
            motion = arm.track(path, q0, t, feedback=config.feedback, network=network, progress=progress, **checked)
        label = plain(name).replace(network.model, network.model.upper(), 1).replace("_", " ")
        paths.plot(*motion.position.reshape(len(t), -1)[:, :2].T.cpu(), linewidth=1.2, label=label)
        draw_norm(errors, t[1:], motion.error[1:])
        run.save(name, motion)
        if not metrics:
            run.figure(name, motion.plot())
        run.curve(f"error/{name}", motion.error)
        metrics[f"{name}_error"] = motion.error.max().item()
    paths.plot(*path(t).reshape(len(t), -1)[:, :2].T.cpu(), "k:", linewidth=1, label="path")
    paths.set(xlabel="x (m)", ylabel="y (m)", title="Where the end goes", aspect="equal")
    errors.set(xlabel="t (s)", ylabel="m", title="Distance from the path")
    figure.legend(fontsize="small", loc="outside right upper")
    run.figure("comparison", figure)
    return metrics


def choose_start(arm: Arm, target: Tensor | None, rows: int, seed: int) -> Tensor:
    """Of many starts in the middle of the limits, each driven to `target` if there is one, the freest above ground."""
    centre = (arm.lower / 2 + arm.upper / 2).nan_to_num(0, 0, 0).clamp(arm.lower, arm.upper)
    low, high = arm.lower.maximum(centre - math.pi), arm.upper.minimum(centre + math.pi)
    shares = torch.rand(_CANDIDATES, len(centre), generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    q, missed = low + (high - low) * (0.2 + 0.6 * shares.to(low)), 0.0
    if target is not None:
        unhurried = arm.with_limits(max_velocity=5.0)
        for _ in range(200):
            q = unhurried.step(q, target, 0.05)
        distance = poses.error(arm.pose(q), target.expand(_CANDIDATES, *target.shape)).norm(dim=1)
        missed = 1e6 * distance
    room = (torch.minimum(q - arm.lower, arm.upper - q) / (high - low)).nan_to_num(1.0).amin(1).clamp(max=0.2)
    # A planar arm has singular values that are zero everywhere, so each counts up to a floor.
    agility = (torch.linalg.svdvals(arm.jacobian(q)[:, :rows]) + 1e-3).log().sum(1)
    heights = arm.kinematics(host=False).frames(q)[:, 2, 3::4] / arm.reach
    clearance = 4 * heights[:, -1].clamp(max=0.25) + 100 * heights.amin(1).clamp(max=0)
    return q[(agility + (room + 1e-3).log() + clearance - missed).argmax()]


def follow(config: FollowSettings, run: Run) -> Metrics:
    settings: Any = OmegaConf.to_container(config, resolve=True)
    arm = Arm() if config.urdf is None else Arm.from_urdf(config.urdf, config.end_link, config.root_link)
    arm, q0, seed = arm.with_limits(**settings["limits"]).to(run.device), settings["q0"], config.seed
    duration = positive(config.duration, "duration")
    path: Signal
    if config.waypoints is None:
        circle, span = config.circle, (0.0, duration)
        q0 = choose_start(arm, None, 6 if circle.hold_orientation else 3, seed) if q0 is None else q0
        start = arm.pose(q0) if circle.hold_orientation else arm.position(q0)
        path = Circle(start, circle.radius, duration / count(circle.laps, "circle.laps"), circle.plane)
    else:
        path = Waypoints.read(config.waypoints, duration).to(run.device)
        span, rows = path.span, poses.split_shape(path.shape, "The path")[2]
        q0 = choose_start(arm, path(span[0]), rows, seed) if q0 is None else q0
    network = None if config.network.model is None else _network(config.network)
    with run.progress("Tracking") as progress:
        motion = arm.track(
            path, q0, _times(*span, config.points), network=network, progress=progress, **settings["control"]
        )
    run.save("motion", motion)
    run.figure("motion", motion.plot())
    metrics: Metrics = {"error": motion.error.max().item()}
    run.curve("error/tracking", motion.error)
    if motion.rotation_error is not None:
        metrics["rotation_error"] = motion.rotation_error.max().item()
        run.curve("error/rotation", motion.rotation_error)
    for name, values in zip(arm.joint_names, motion.q.unbind(-1), strict=True):
        run.curve(f"state/{name}", values)
    return {
        **metrics,
        "final_error": motion.error[-1].max().item(),
        "fastest_joint": motion.velocity.abs().max().item(),
        "drift": (motion.q[-1] - motion.q[0]).norm(dim=-1).max().item(),
    }
