"""The sampled-data tracker against direct solves, held or extrapolated: time per sample and prediction error."""

from collections.abc import Callable

import torch
from torch import Tensor

import torchznn as tz
from benchmarks.common import best_time, report, setup

DT = 1e-3
SAMPLES = 40
Step = Callable[[Tensor], Tensor]


def samples(rows: int, columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(rows)
    base, first, second = torch.randn(3, rows, columns, dtype=torch.float64, generator=generator)
    t = 1 + DT * torch.arange(SAMPLES, dtype=torch.float64)[:, None, None]
    return (base + 0.5 * first * t.sin() + 0.5 * second * (2 * t).cos()).to(device)


def extrapolate(history: list[Tensor], newest: Tensor) -> Tensor:
    history[:] = [newest, *history[:3]]
    if len(history) < 4:
        return newest
    return (history[0] + history[2]).mul_(4).sub_(history[1], alpha=6).sub_(history[3])


def extrapolated_pinv() -> Step:
    history: list[Tensor] = []
    return lambda A: extrapolate(history, torch.linalg.pinv(A))


def inverse_free() -> Step:
    """Extrapolate (AᵀA)⁻¹ and take one Newton–Schulz step, with no checks: it cannot survive a jump."""
    inverses: list[Tensor] = []
    history: list[Tensor] = []
    guess = None

    def step(A: Tensor) -> Tensor:
        nonlocal guess
        gram = A.T @ A
        H = torch.linalg.inv(gram) if len(inverses) < 4 else torch.addmm(guess, guess, gram @ guess, beta=2, alpha=-1)
        guess = extrapolate(inverses, H)
        return extrapolate(history, H @ A.T)

    return step


def main() -> None:
    device = setup(__doc__)
    methods: dict[str, Callable[[], Step]] = {
        "pinv, held": lambda: torch.linalg.pinv,
        "pinv, extrapolated": extrapolated_pinv,
        "Newton–Schulz, unguarded": inverse_free,
        "tz.Tracker": lambda: tz.Tracker(DT).step,
    }
    rows = []
    for shape in ((8, 6), (64, 48), (128, 96), (512, 384)):
        A = samples(*shape, device)
        exact, figures = torch.linalg.pinv(A[-5:]), {}
        for name, make in methods.items():

            def run(make: Callable[[], Step] = make, A: Tensor = A) -> list[Tensor]:
                step = make()
                return [step(sample) for sample in A]

            seconds = best_time(run, 1 if shape[0] > 200 else 20) / SAMPLES
            error = ((torch.stack(run()[-6:-1]) - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max().item()
            figures[name] = seconds, error
            held = figures["pinv, held"]
            size = " x ".join(map(str, shape))
            rows.append([size, name, round(seconds * 1e6), seconds / held[0], error, held[1] / error])
    header = ["A", "method", "µs a sample", "share of pinv", "relative error", "times more accurate than held"]
    report(f"The next pseudoinverse at dt = {DT:g}", header, rows)


if __name__ == "__main__":
    main()
