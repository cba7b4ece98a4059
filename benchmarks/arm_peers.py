"""One control period as a user of pink, or of pinocchio with NumPy, would write it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pink
import pinocchio as pin
from pink.tasks import FrameTask

#: (q, the target pose, its velocity) ↦ the next q.
Step = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
#: The solvers of pink's quadratic program that suit small dense ones. The benchmark takes the faster.
PINK_SOLVERS = ("quadprog", "daqp")


def model_of(file: Path, joints: list[str], max_velocity: np.ndarray) -> pin.Model:
    """The robot with all but these joints locked, so that the peers do no more work than the arm."""
    model = pin.buildModelFromUrdf(str(file))
    locked = [model.getJointId(name) for name in list(model.names)[1:] if name not in joints]
    model = pin.buildReducedModel(model, locked, pin.neutral(model))
    model.velocityLimit = max_velocity
    return model


def pink_step(model: pin.Model, end_link: str, dt: float, feedback: float, solver: str) -> Step:
    """Differential inverse kinematics within the position and velocity limits. It has no feedforward."""
    configuration = pink.Configuration(
        model, model.createData(), (model.lowerPositionLimit + model.upperPositionLimit) / 2
    )
    task = FrameTask(end_link, position_cost=1.0, orientation_cost=1.0, gain=-np.expm1(-feedback * dt))

    def step(q: np.ndarray, target: np.ndarray, velocity: np.ndarray) -> np.ndarray:
        configuration.update(q)
        task.set_target(pin.SE3(target))
        return q + dt * pink.solve_ik(configuration, [task], dt, solver=solver, damping=1e-8)

    return step


def pinocchio_step(model: pin.Model, end_link: str, dt: float, feedback: float) -> Step:
    """Damped least squares, which has no limits and checks nothing."""
    data, frame = model.createData(), model.getFrameId(end_link)
    damping, rate = 1e-8 * np.eye(6), -np.expm1(-feedback * dt) / dt

    def step(q: np.ndarray, target: np.ndarray, velocity: np.ndarray) -> np.ndarray:
        J = pin.computeFrameJacobian(model, data, q, frame, pin.LOCAL_WORLD_ALIGNED)
        end = data.oMf[frame]
        error = np.concatenate([target[:3, 3] - end.translation, pin.log3(target[:3, :3] @ end.rotation.T)])
        return q + dt * (J.T @ np.linalg.solve(J @ J.T + damping, velocity + rate * error))

    return step
