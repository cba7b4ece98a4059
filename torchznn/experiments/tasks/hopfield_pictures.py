"""Pictures for the recall experiment."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.results.plotting import panels
from torchznn.hopfield.dynamics.result import draw_states

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SIZE = 128
MAX_SHOWN = 8


def shapes(size: int) -> Tensor:
    """A ring, a cross, a triangle, a chequerboard, a heart and a wave, (6, size, size), of ±1."""
    if size > MAX_SIZE:
        raise InputError(f"The pictures can be up to {MAX_SIZE} pixels wide; got {size}.")
    line = torch.linspace(-1, 1, size, dtype=torch.float64, device="cpu")
    y, x = torch.meshgrid(-line, line, indexing="ij")
    radius = torch.hypot(x, y)
    drawn = [
        (radius > 0.5) & (radius < 0.9),
        (x.abs() - y.abs()).abs() < 0.28,
        (y > -0.75) & (y < 0.9 - 1.8 * x.abs()),
        ((1.99 * x).floor() + (1.99 * y).floor()) % 2 == 0,
        x**2 + (1.15 * y + 0.25 - 0.75 * x.abs().sqrt()) ** 2 < 0.65,
        (y - 0.5 * torch.sin(4.5 * x)).abs() < 0.35,
    ]
    return torch.stack(drawn).double() * 2 - 1


def gallery(rows: Mapping[str, Tensor], shape: Sequence[int]) -> "Figure":
    """A row of pictures for each named set of states (P, n); the first `MAX_SHOWN` of each."""
    shown = min(MAX_SHOWN, *map(len, rows.values()))
    figure, axes = panels(len(rows), shown, figsize=(1.5 * shown + 0.4, 1.5 * len(rows)))
    for row, (name, states) in enumerate(rows.items()):
        for column in range(shown):
            panel = axes[row * shown + column]
            draw_states(panel, states[column].reshape(*shape))
            panel.set(xticks=[], yticks=[], ylabel="" if column else name, aspect="equal")
    return figure
