"""Real arms: a whole path, and one control period beside pink and beside pinocchio with NumPy."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchznn as tz
from benchmarks.arm_peers import PINK_SOLVERS, Step, model_of, pink_step, pinocchio_step
from benchmarks.common import best_time, report, setup, timed
from torchznn.control.arm import Circle, Spheres, Waypoints

ROBOTS = {
    "Panda": ("panda.urdf", "panda_hand_tcp", [0, -0.6, 0, -2.2, 0, 1.7, 0.8]),
    "UR5": ("ur5_robot.urdf", "tool0", [0.2, -1.3, 1.6, -1.8, -1.5, 0.3]),
}
DT = 1e-3
FEEDBACK = 10.0
# Periods are timed in short blocks, one contender after another, so that all meet the same machine.
PERIODS = 1000
BLOCK = 25
REPEATS = 25
FLEET = 1024
SLOW_JOINTS = 0.15


def pose_path(start: Tensor) -> Callable[[Tensor], Tensor]:
    """A loop of 0.2 m in space, during which the end swings by 0.35 rad about a skew axis."""
    axis = start.new_tensor([[0, -1, 0.5], [1, 0, -0.3], [-0.5, 0.3, 0]])

    def path(t: Tensor) -> Tensor:
        rotation = torch.linalg.matrix_exp(0.3 * t.sin() * axis) @ start[:3, :3]
        position = start[:3, 3] + 0.1 * torch.stack([t.sin(), 1 - t.cos(), 0.5 * (2 * t).sin()])
        return torch.cat([torch.cat([rotation, position[:, None]], 1), start[3:]])

    return path


def follow(name: str, arm: tz.Arm, path: object, q0: list[float], **options: Any) -> list:
    track = functools.partial(arm.track, path, q0, torch.linspace(0, 10, 1001), **options)
    seconds, (stepped, _), motion = best_time(track, 3), timed(lambda: track(method="dopri5")), track()
    turn = "" if motion.rotation_error is None else motion.rotation_error.max().item()
    return [name, 1e3 * seconds, round(1e3 * stepped), motion.error.max().item(), turn]


def panda_paths(arm: tz.Arm, q0: list[float]) -> Iterator[list]:
    start, times = arm.position(q0), torch.linspace(0, 10, 1001, dtype=torch.float64)
    held = arm.with_limits(lower={"panda_joint1": -0.1})
    yield follow("Panda, position, joint 1 at a limit", held, Circle(start, 0.15, 10, "yx"), q0)
    recording = Waypoints(times, start + (Circle(start, 0.1, 10)(times) - start).round(decimals=4))
    yield follow("Panda, 1,001 waypoints rounded to 0.1 mm", arm, recording, q0)
    sphere = Spheres([-0.12, 0.17, 0.63], 0.08, link_radius=0.06)
    yield follow("Panda, pose, elbow along a sphere", arm, Circle(arm.pose(q0), 0.12, 10, "yx"), q0, constraints=sphere)


def loop_of(arm: tz.Arm, q0: list[float]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """q, the target and its velocity in each period of a closed loop on the pose path."""
    targets, rates = tz.as_signal(pose_path(arm.pose(q0))).jet(DT * torch.arange(PERIODS, dtype=torch.float64))
    spins = rates[:, :3, :3] @ targets[:, :3, :3].mT
    twists = torch.cat([rates[:, :3, 3], spins[:, [2, 0, 1], [1, 2, 0]]], 1)
    periods, q = [], arm.as_joints(q0)
    for target, twist in zip(targets, twists, strict=True):
        periods.append((q, target, twist))
        q = arm.step(q, target, DT, twist)
    return periods


def mean_period(contenders: Sequence[tuple[Callable, Sequence[tuple]]]) -> list[float]:
    """For each step function and its periods, the mean time of one in µs. Each block counts with its best time."""

    def run(step: Callable, periods: Sequence[tuple]) -> None:
        for period in periods:
            step(*period)

    starts = range(0, PERIODS, BLOCK)
    seconds = [
        [
            [timed(functools.partial(run, step, periods[i : i + BLOCK]))[0] for step, periods in contenders]
            for i in starts
        ]
        for _ in range(REPEATS)
    ]
    return (1e6 * np.min(seconds, 0).sum(0) / PERIODS).tolist()


def one_arm(name: str, arm: tz.Arm, file: Path, end_link: str, q0: list[float]) -> list:
    model = model_of(file, arm.joint_names, arm.max_velocity.numpy(force=True))
    periods = loop_of(arm, q0)
    arrays = [tuple(part.numpy(force=True) for part in period) for period in periods]
    pinks = [pink_step(model, end_link, DT, FEEDBACK, solver) for solver in PINK_SOLVERS]
    peers = [*pinks, pinocchio_step(model, end_link, DT, FEEDBACK)]

    def ours(q: Tensor, target: Tensor, twist: Tensor) -> Tensor:
        return arm.step(q, target, DT, twist)

    own, *pink_times, plain = mean_period([(ours, periods), *((peer, arrays) for peer in peers)])
    speeds = torch.stack([(ours(*period) - period[0]).abs() / DT for period in periods])
    limited = (speeds >= arm.max_velocity * (1 - 1e-9)).any(1).double().mean().item()
    return [name, f"{limited:.0%}", own, min(pink_times), min(pink_times) / own, plain]


def fleet(name: str, arm: tz.Arm, peer: Step, q0: list[float]) -> list:
    offsets = 0.2 * torch.rand(FLEET, len(q0), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    q = arm.as_joints(q0) + offsets.to(arm.lower)
    targets, twists = arm.pose(q + 1e-4), q.new_full((FLEET, 6), 0.05)
    members = list(zip(*(part.numpy(force=True) for part in (q, targets, twists)), strict=True))

    def ours() -> Tensor:
        return arm.step(q, targets, DT, twists)

    def theirs() -> np.ndarray:
        return np.stack([peer(*member) for member in members])

    own, other = np.min([[timed(work)[0] for work in (ours, theirs)] for _ in range(30)], 0).tolist()
    return [name, 1e3 * own, 1e3 * other, other / own, float(np.abs(ours().numpy(force=True) - theirs()).max())]


def main() -> None:
    device = setup(__doc__)
    parser = argparse.ArgumentParser()
    parser.add_argument("--robots", type=Path, default=Path("../shared/data/robots"), help="holds the two URDFs")
    folder = parser.parse_known_args()[0].robots
    paths, steps, fleets = [], [], []
    for name, (file, end_link, q0) in ROBOTS.items():
        arm = tz.Arm.from_urdf(folder / file, end_link).to(device)
        paths.append(follow(f"{name}, pose", arm, pose_path(arm.pose(q0)), q0))
        paths += panda_paths(arm, q0) if name == "Panda" else ()
        steps.append(one_arm(name, arm, folder / file, end_link, q0))
        slow = arm.with_limits(max_velocity=SLOW_JOINTS)
        steps.append(one_arm(f"{name}, {SLOW_JOINTS} rad/s", slow, folder / file, end_link, q0))
        model = model_of(folder / file, arm.joint_names, arm.max_velocity.numpy(force=True))
        fleets.append(fleet(name, arm, pinocchio_step(model, end_link, DT, FEEDBACK), q0))
    report("A path of 10 s", ["arm", "track, ms", "stepped by dopri5, ms", "error, m", "error, rad"], paths)
    report("One period", ["arm", "at a limit", "Arm.step, µs", "pink, µs", "speed-up", "pinocchio, µs"], steps)
    report(f"{FLEET:,} arms", ["arm", "Arm.step, ms", "pinocchio, ms", "speed-up", "difference, rad"], fleets)


if __name__ == "__main__":
    main()
