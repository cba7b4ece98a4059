"""Every public feature, through Python and the command line, at a small size and at ten times that."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchznn as tz
from benchmarks.common import in_fresh_process, report, setup, timed
from torchznn.control.arm import Circle

Work = Callable[[], Any]
T = np.linspace(0, 10, 201)
ROOT = Path(__file__).parents[1]
#: name -> (what the size counts, the small size, a function from the size and the device to the work)
FEATURES: dict[str, tuple[str, int, Callable[[int, torch.device], Work]]] = {}


def feature(name: str, unit: str, size: int) -> Callable[[Callable], Any]:
    def register(build: Callable) -> Callable:
        FEATURES[name] = unit, size, build
        return build

    return register


def random(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.float64).to(device)


def moving(device: torch.device, rows: int, columns: int, shift: float = 3.0) -> Callable[[torch.Tensor], torch.Tensor]:
    base, swing = random(device, 2, rows, columns) / (rows + columns) ** 0.5 / 2
    base = base + shift * torch.eye(rows, columns, device=device)
    return lambda t: base + torch.cos(1.3 * t) * swing


def equation(device: torch.device, n: int) -> Any:
    return tz.MatrixEquation(moving(device, n + 3, n), moving(device, n + 3, 5), moving(device, 3, 5))


def solving(model: Any, y0: Any = None, t: Any = T) -> Work:
    return lambda: tz.solve(model, y0, t)


def low_rank(n: int, device: torch.device) -> Work:
    left, right = moving(device, n + 3, n // 2), moving(device, n // 2, n)
    return solving(tz.DZNN(tz.MatrixEquation(lambda t: left(t) @ right(t), moving(device, n + 3, 2))))


def black_box(n: int, device: torch.device) -> Work:
    A = moving(torch.device("cpu"), n, n)
    return lambda: tz.solve(tz.ZNN(tz.Inverse(lambda t: A(t).numpy())).to(device), None, T, method="dopri5")


def program(n: int, device: torch.device) -> Work:
    eye = torch.eye(n, dtype=torch.float64, device=device)
    p = random(device, n)
    return solving(tz.ZNN(tz.QuadraticProgram(eye + 0.1, lambda t: p * t.cos(), C=eye, d=0.5 + 0 * p)))


def nonlinear(n: int, device: torch.device) -> Work:
    A = moving(device, n, n)
    return solving(tz.ZNN(tz.Equation(lambda t, x: A(t) @ x + x**3 - t.sin(), n, start=random(device, n))))


FINITE_TIME = tz.activations.SignBiPower()
for name, build in {
    "GZNN": lambda n, device: solving(tz.GZNN(equation(device, n))),
    "NZNNV2": lambda n, device: solving(tz.NZNNV2(equation(device, n))),
    "DZNN, rank-deficient": low_rank,
    "A NumPy function, integrated": black_box,
    "A finite-time law": lambda n, device: solving(tz.GZNN(equation(device, n), activation=FINITE_TIME)),
    "An integral term and random noise": lambda n, device: solving(
        tz.ZNN(equation(device, n), integral_gain=25.0, noise=tz.RandomNoise((n, 3), bandwidth=1.0).to(device))
    ),
    "GNN at gain 1e6": lambda n, device: solving(tz.GNN(equation(device, n), 1e6)),
    "IMRNN, moving": lambda n, device: solving(tz.IMRNN(tz.Pseudoinverse(moving(device, n + 3, n, 2.0)))),
    "Sylvester": lambda n, device: solving(tz.ZNN(tz.Sylvester(*(moving(device, n, n) for _ in range(3))))),
    "Quadratic program": program,
    "Equation": nonlinear,
}.items():
    feature(name, "rows", 7)(build)


@feature("Sampled coefficients", "samples and outputs", 5000)
def sampled(size: int, device: torch.device) -> Work:
    t = torch.linspace(0, 10, size, dtype=torch.float64, device=device)
    A = moving(device, 5, 5)(t[:, None, None])
    return lambda: tz.solve(tz.ZNN(tz.Inverse(tz.Sampled(t, A))), None, t)


@feature("Tracker", "samples", 1000)
def tracker(size: int, device: torch.device) -> Work:
    A = moving(device, 20, 14)(1e-3 * torch.arange(size, device=device).double()[:, None, None])
    return lambda: tz.Tracker(dt=1e-3).run(A)


@feature("Arm.track", "joints", 4)
def arm(size: int, device: torch.device) -> Work:
    robot, q0 = tz.Arm.planar([3 / size] * size).to(device), torch.full((size,), 2 / size, device=device).double()
    return lambda: robot.track(Circle(robot.position(q0), radius=0.3, period=5.0), q0, T)


def log(size: int, device: torch.device) -> Any:
    """A noisy log of a second-order plant with a saturating input."""
    from scipy.signal import lfilter

    u = np.random.default_rng(0).uniform(-2, 2, size // 10).repeat(10)
    y = lfilter([0, 0.1, 0.05], [1, -1.5, 0.65], np.tanh(u)) + 0.01 * np.random.default_rng(1).normal(size=size)
    return tz.Recording(y[:, None], u[:, None], dt=0.1).to(device)


@feature("Recording.read", "rows", 100_000)
def read(size: int, device: torch.device) -> Work:
    log(size, torch.device("cpu")).to_pandas().to_csv("log.csv")
    return lambda: tz.Recording.read("log.csv", inputs=[1], outputs=[2], time=0)


@feature("fit", "samples", 1500)
def fit(size: int, device: torch.device) -> Work:
    data = log(size, device)
    return lambda: tz.fit(data, progress=False)


@feature("A model's simulate", "samples", 10_000)
def simulate(size: int, device: torch.device) -> Work:
    data, model = log(size, device), tz.fit(log(500, device), tz.ETUNI, members=1, progress=False)
    return lambda: model.simulate(data.y[: model.history], data.u)


@feature("closed_loop, 50 steps with bounds", "horizon", 15)
def control(size: int, device: torch.device) -> Work:
    model = tz.fit(log(500, device), tz.ETUNI, members=1, progress=False)
    mpc = tz.PredictiveController(model, horizon=size, move_weight=0.01, bounds=(-1, 1), rate_bounds=(-0.3, 0.3))
    return lambda: tz.closed_loop(model, mpc, [0.0], torch.full((51, 1), 0.5, device=device).double())


@feature("Hopfield recall, 100 probes", "neurons", 300)
def recall(size: int, device: torch.device) -> Work:
    patterns = random(device, 100, size).sign()
    probes = tz.hopfield.corrupt(patterns, 0.05)
    return lambda: tz.DiscreteHopfield.from_patterns(patterns, rule="storkey").run(probes)


@feature("Hopfield attractors and certify", "thousand states", 30)
def attractors(size: int, device: torch.device) -> Work:
    n = round(np.log2(1000 * size))
    net = tz.DiscreteHopfield((3 * random(device, n, n)).round())
    return lambda: (net.attractors(mode="parallel"), net.certify(mode="serial"))


@feature("ContinuousHopfield", "neurons", 100)
def graded(size: int, device: torch.device) -> Work:
    W = random(device, size, size) / size**0.5
    return solving(tz.ContinuousHopfield(W + W.T, random(device, size)), random(device, size))


def delayed(neurons: int, device: torch.device) -> Any:
    A, B, G = random(device, 3, neurons, neurons, 4) / neurons**0.5
    delays = {"leakage_delay": 0.3, "delay": "0.5*sin(t)^2", "max_delay": 0.5, "kernel": tz.ExponentialKernel(3.0)}
    return tz.CliffordHopfield(tz.Clifford(0, 2), C=[1.0] * neurons, A=A, B=B, G=G, **delays)


@feature("CliffordHopfield", "neurons", 3)
def clifford(size: int, device: torch.device) -> Work:
    return solving(delayed(size, device), random(device, size, 4))


@feature("design_gains and certify", "neurons", 3)
def synchronise(size: int, device: torch.device) -> Work:
    net = delayed(size, device)
    return lambda: tz.design_gains(net, rate=0.1).certify()


#: The arguments of a command, with {} for the size, and the small size.
COMMANDS = [
    ("simulate.py time.points={}", 201),
    ("simulate.py model=dznn problem=glme5 time.stop={}", 3),
    ("simulate.py experiment=arm circle.laps={}", 1),
    ("simulate.py experiment=hopfield_capacity hopfield.neurons={}", 64),
    ("simulate.py experiment=clifford_chaotic duration={}", 5),
    ("train.py data.samples={}", 400),
    ("train.py experiment=orbit_control horizons=[{}]", 3),
]


def measure(name: str, size: int, device: torch.device) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return timed(FEATURES[name][2](size, device))[0]


def command(*arguments: str) -> list[float]:
    """Seconds and peak MiB of a Python process."""
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        seconds, (_, status, usage) = timed(lambda: os.wait4(process.pid, 0))
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed")
    return [seconds, round(usage.ru_maxrss / 1024)]


def main() -> None:
    device = setup(__doc__)
    columns = ["s", "peak MiB", "s at 10x", "peak MiB at 10x"]
    rows: list[list[Any]] = []
    for name, (unit, size, _) in FEATURES.items():
        runs = [in_fresh_process(measure, name, scale * size, device) for scale in (1, 10)]
        rows.append([name, f"{size:,} {unit}", *(x for _, peak, seconds in runs for x in (seconds, round(peak)))])
    report("Python: the first call in a fresh process", ["feature", "size", *columns], rows)
    rows = [["`python -c 'import torch'`", *command("-c", "import torch"), "", ""]]
    for text, size in COMMANDS:
        script, *settings = text.split()
        runs = [
            command(str(ROOT / script), f"device={device}", *(x.format(scale * size) for x in settings))
            for scale in (1, 10)
        ]
        rows.append([f"`{text.format(size)}`", *runs[0], *runs[1]])
    report("The command line, from start to exit", ["command", *columns], rows)


if __name__ == "__main__":
    main()
