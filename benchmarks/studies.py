"""A paper's study against SciPy loops, and a discrete network against a NumPy loop, both derived by hand."""

import functools
import math
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from scipy.integrate import solve_ivp

import torchznn as tz
from benchmarks.common import best_time, report, setup, timed

TIMES = np.linspace(0, 10, 201)
STARTS = np.random.default_rng(0).uniform(-2, 2, (100, 2, 2))
#: SciPy runs this many of the starts, and its time is scaled to all.
SAMPLED = 2
NOISES = {None: lambda t: 0.0, 1.0: lambda t: 1.0, "0.2*t": lambda t: 0.2 * t, "sin(2*t)": lambda t: math.sin(2 * t)}
TOLERANCES = {"rtol": 1e-7, "atol": 1e-9}
EYE = np.eye(2)


def root(e: np.ndarray) -> np.ndarray:
    return (np.sign(e) * np.sqrt(np.abs(e)) + e * np.abs(e)) / 2


def new_laws() -> dict[str, tuple[tz.Law, Callable]]:
    """Each law, and the same in NumPy."""
    F, G = tz.activations.BipolarSigmoid(2.0), tz.activations.SignBiPower(0.5)
    return {
        "harmonic with tanh": (
            tz.laws.Custom(lambda t, E, z, w: (-10 * E - 10 * F(E) - 50 * z, E - 4 * w, z), states=2),
            lambda E, z, w: (-10 * E - 10 * np.tanh(E) - 50 * z, E - 4 * w, z),
        ),
        "finite-time with an integral": (
            tz.laws.Custom(lambda t, E, z: (-10 * G(E) - 25 * z, E), states=1),
            lambda E, z: (-10 * root(E) - 25 * z, E),
        ),
    }


def by_hand(law: Callable | None, noise: Callable[[float], float]) -> Callable:
    """The field for A X = I with a turning A, whose inverse is its transpose. Without a law it is GNN's."""

    def field(t: float, y: np.ndarray) -> np.ndarray:
        sin, cos = math.sin(t), math.cos(t)
        A, (X, *states) = np.array([[sin, cos], [-cos, sin]]), y.reshape(-1, 2, 2)
        if law is None:
            return (-10 * A.T @ (A @ X - EYE) + noise(t)).ravel()
        push, *rates = law(A @ X - EYE, *states)
        return np.concatenate([A.T @ (push + noise(t) - np.array([[cos, -sin], [sin, cos]]) @ X), *rates]).ravel()

    return field


def scipy_study(law: Callable, states: int, method: str) -> np.ndarray:
    """The last X of each model, noise and sampled start."""
    models = [(None, 0), (lambda E: (-10 * E,), 0), (lambda E, z: (-10 * E - 25 * z, E), 1), (law, states)]
    options = {"method": method, "t_eval": TIMES, **TOLERANCES}
    ends = [
        solve_ivp(by_hand(each, noise), (0, 10), np.r_[start.ravel(), np.zeros(4 * count)], **options).y[:4, -1]
        for each, count in models
        for noise in NOISES.values()
        for start in STARTS[:SAMPLED]
    ]
    return np.array(ends)


def our_study(law: tz.Law, device: torch.device) -> tz.Study:
    problem = tz.Inverse([["sin(t)", "cos(t)"], ["-cos(t)", "sin(t)"]]).to(device)
    models = {
        "GNN": tz.GNN(problem),
        "ZNN": tz.ZNN(problem),
        "Integral ZNN": tz.ZNN(problem, integral_gain=25.0),
        "Ours": tz.ZNN(problem, law=law),
    }
    return tz.compare(models, torch.from_numpy(STARTS).to(device), TIMES, noises=list(NOISES), **TOLERANCES)


def studies(device: torch.device) -> None:
    rows = []
    our_study(tz.Law(), device)
    for name, (law, plain) in new_laws().items():
        ours, study = timed(lambda law=law: our_study(law, device))
        with tempfile.TemporaryDirectory() as folder:
            files = best_time(lambda: [study.save(f"{folder}/study.{kind}") for kind in ("tex", "pdf")], 1)  # noqa: B023
        seconds, ends = timed(lambda: scipy_study(plain, law.order, "LSODA"))  # noqa: B023
        theirs = seconds * len(STARTS) / SAMPLED
        found = torch.cat([sol.y[-1, :SAMPLED] for sol in study.solutions.values()]).flatten(1).cpu().numpy()
        rows.append([name, ours, files, theirs, theirs / ours, float(np.abs(found - ends).max())])
    header = ["The new law", "torchznn, s", "Table and figure, s", "SciPy, s", "Speed-up", "Difference"]
    report("4 models, 4 noises and 100 starts", header, rows)


def numpy_loop(start: np.ndarray, steps: int, dt: float, gain: float) -> np.ndarray:
    """Taylor–Zhang on three nonlinear equations."""
    x = [start]
    for k in range(steps):
        (a, b, c), t = x[-1], k * dt
        error = np.array([a**3 + a + b - math.sin(t), math.exp(b) + a * c - 2 - math.cos(t), c + math.sin(a) - t / 10])
        jacobian = np.array([[3 * a * a + 1, 1, 0], [c, math.exp(b), a], [math.cos(a), 0, 1]])
        change = dt * np.linalg.solve(jacobian, np.array([math.cos(t), -math.sin(t), 0.1]) - gain * error)
        x.append(x[-1] + change if k < 2 else change + 1.5 * x[-1] - x[-2] + 0.5 * x[-3])
    return x[-1]


def discrete(device: torch.device, steps: int = 2000, dt: float = 1e-3, gain: float = 100.0) -> None:
    def error(t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        a, b, c = x
        return torch.stack([a**3 + a + b - t.sin(), b.exp() + a * c - 2 - t.cos(), c + a.sin() - t / 10])

    net = tz.Discrete(tz.ZNN(tz.Equation(error, 3), gain), dt).to(device)
    starts = np.random.default_rng(0).uniform(0, 0.5, (1000, 3))
    t, loop = np.linspace(0, steps * dt, 101), best_time(lambda: numpy_loop(starts[0], steps, dt, gain), 3)
    rows = []
    for count in (1, 10, 100, 1000):
        y0 = torch.from_numpy(starts[:count]).to(device)
        run = functools.partial(tz.solve, net, y0, t)
        ours, sol = best_time(run, 2), run()
        gap = np.abs(sol.y[-1, 0].cpu().numpy() - numpy_loop(starts[0], steps, dt, gain)).max()
        rows.append([count, 1e6 * ours / steps, 1e6 * count * loop / steps, count * loop / ours, float(gap)])
    report("A discrete network", ["Starts", "torchznn, µs a step", "NumPy, µs a step", "Speed-up", "Difference"], rows)


if __name__ == "__main__":
    place = setup(__doc__)
    discrete(place)
    studies(place)
