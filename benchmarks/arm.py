"""Real arms: a whole path against real time, and one control period against pytorch-kinematics."""

import argparse
import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import pytorch_kinematics as pk
import torch
from torch import Tensor

import torchznn as tz
from benchmarks.common import best_time, report, setup, timed
from torchznn.control.arm import Circle, Waypoints

ROBOTS = {
    "Panda": ("panda.urdf", "panda_hand_tcp", [0, -0.6, 0, -2.2, 0, 1.7, 0.8]),
    "UR5": ("ur5_robot.urdf", "tool0", [0.2, -1.3, 1.6, -1.8, -1.5, 0.3]),
}
DT = 1e-3
CALLS = 50


def pose_path(start: Tensor) -> Callable[[Tensor], Tensor]:
    """A loop of 0.2 m in space, during which the end swings by 0.35 rad about a skew axis."""
    axis = start.new_tensor([[0, -1, 0.5], [1, 0, -0.3], [-0.5, 0.3, 0]])

    def path(t: Tensor) -> Tensor:
        rotation = torch.linalg.matrix_exp(0.3 * t.sin() * axis) @ start[:3, :3]
        position = start[:3, 3] + 0.1 * torch.stack([t.sin(), 1 - t.cos(), 0.5 * (2 * t).sin()])
        return torch.cat([torch.cat([rotation, position[:, None]], 1), start[3:]])

    return path


def damped_least_squares(file: Path, end_link: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """The usual step, which has no limits and checks nothing."""
    with contextlib.redirect_stderr(io.StringIO()):
        chain = pk.build_serial_chain_from_urdf(file.read_bytes(), end_link).to(dtype=torch.float64)
    damping = 1e-4 * torch.eye(6, dtype=torch.float64)

    def step(q: Tensor, target: Tensor, velocity: Tensor) -> Tensor:
        J, end = chain.jacobian(q, ret_eef_pose=True)
        if target.shape[-1] == 3:
            J, error = J[:, :3], target - end[:, :3, 3]
        else:
            turn = pk.matrix_to_axis_angle(target[..., :3, :3] @ end[:, :3, :3].mT)
            error = torch.cat([target[..., :3, 3] - end[:, :3, 3], turn], 1)
        gram = J @ J.mT + damping[: J.shape[1], : J.shape[1]]
        return q + DT * (J.mT @ torch.linalg.solve(gram, (velocity + 10 * error)[..., None]))[..., 0]

    return step


def follow(name: str, arm: tz.Arm, path: object, q0: list[float]) -> list:
    seconds, motion = timed(lambda: arm.track(path, q0, torch.linspace(0, 10, 1001)))
    turn = "" if motion.rotation_error is None else motion.rotation_error.max().item()
    room = torch.minimum(motion.q - arm.lower, arm.upper - motion.q).min().item()
    return [name, seconds, motion.error.max().item(), turn, room]


def main() -> None:
    device = setup(__doc__)
    parser = argparse.ArgumentParser()
    parser.add_argument("--robots", type=Path, default=Path("../shared/data/robots"), help="holds the two URDFs")
    folder = parser.parse_known_args()[0].robots
    paths, steps = [], []
    for name, (file, end_link, q0) in ROBOTS.items():
        arm = tz.Arm.from_urdf(folder / file, end_link).to(device)
        paths.append(follow(f"{name}, pose", arm, pose_path(arm.pose(q0)), q0))
        if name == "Panda":
            held = arm.with_limits(lower={"panda_joint1": -0.1})
            paths.append(
                follow("Panda, position, joint 1 at a limit", held, Circle(arm.position(q0), 0.15, 10, "yx"), q0)
            )
            times, start = torch.linspace(0, 10, 1001, dtype=torch.float64), arm.position(q0)
            recording = Waypoints(times, start + (Circle(start, 0.1, 10)(times) - start).round(decimals=4))
            paths.append(follow("Panda, 1,001 waypoints rounded to 0.1 mm", arm, recording, q0))
        peer = damped_least_squares(folder / file, end_link)
        for task, batch in (("pose", ()), ("position", ()), ("pose", (1000,))):
            q = arm.as_joints(q0).expand(*batch, -1).contiguous()
            target = arm.pose(q + 1e-3) if task == "pose" else arm.position(q + 1e-3)
            velocity = q.new_full((6 if task == "pose" else 3,), 0.05)
            on_cpu = q.cpu(), target.cpu(), velocity.cpu()

            def ours(q: Tensor = q, target: Tensor = target, velocity: Tensor = velocity, arm: tz.Arm = arm) -> Tensor:
                return arm.step(q, target, DT, velocity)

            def theirs(inputs: tuple = on_cpu, peer: Callable = peer) -> Tensor:
                return peer(*inputs)

            calls = 2 if batch else CALLS
            own, other = (best_time(lambda f=f, n=calls: [f() for _ in range(n)], 15) / calls for f in (ours, theirs))
            gap = (ours().cpu() - theirs()).abs().max().item()
            steps.append(
                [
                    f"{name}, {task}" + ", 1000 arms" * bool(batch),
                    round(own * 1e6),
                    round(other * 1e6),
                    other / own,
                    gap,
                ]
            )
    report("A path of 10 s", ["arm", "seconds", "error, m", "error, rad", "least room to a limit, rad"], paths)
    report("One period", ["arm", "Arm.step, µs", "pytorch-kinematics, µs", "speed-up", "difference, rad"], steps)


if __name__ == "__main__":
    main()
