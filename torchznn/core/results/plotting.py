"""The look that all figures share. Matplotlib loads on first use."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torchznn.core.results.base import to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LINES = 12
# Colours that readers with a colour deficiency can tell apart (Okabe and Ito), and dashes for print in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (3, 3)))


def line_style(index: int) -> dict[str, Any]:
    """The look of one of several curves, in which those that coincide stay visible."""
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)], "linewidth": 1.2}


def panels(rows: int = 1, columns: int = 1, **options: Any) -> tuple["Figure", list["Axes"]]:
    """A new figure and its axes, row by row."""
    from matplotlib import pyplot

    options.setdefault("figsize", (4.8 * columns, 3.4 * rows))
    figure, grid = pyplot.subplots(rows, columns, squeeze=False, layout="constrained", **options)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
    return figure, list(grid.flat)


def plain(text: Any) -> str:
    """A user's text as a label, which Matplotlib would otherwise read as mathematics between dollar signs."""
    return str(text).replace("$", r"\$")


def draw_entries(axes: "Axes", t: Tensor, values: Tensor, name: str | None = None, **style: Any) -> None:
    """Draw the first `MAX_LINES` entries of `values` (T, ...) against time; real parts if they are complex."""
    curves = to_numpy(values.reshape(len(values), -1)[:, :MAX_LINES]).real
    for column, entry in zip(curves.T, np.ndindex(*values.shape[1:]), strict=False):
        label = name and (f"{name}{list(entry)}" if entry else name)
        axes.plot(to_numpy(t), column, label=label, **{"linewidth": 1.2, **style})


def draw_norm(axes: "Axes", t: Tensor, norm: Tensor, label: str | None = None, **style: Any) -> None:
    """Draw a norm (T, *batch) on a log scale; a batch shows its worst member, over a band down to its best."""
    curves = to_numpy(norm.reshape(len(norm), -1))
    # An exact zero has no place on a log scale, so it is drawn at the smallest value that occurs.
    curves = np.maximum(curves, curves[curves > 0].min() if (curves > 0).any() else 1e-16)
    (line,) = axes.semilogy(to_numpy(t), curves.max(1), label=label, **{"linewidth": 1.2, **style})
    if curves.shape[1] > 1:
        axes.fill_between(to_numpy(t), curves.min(1), curves.max(1), color=line.get_color(), alpha=0.2)
    # Minor ticks on many decades take most of the drawing time.
    low, high = axes.dataLim.intervaly
    axes.minorticks_off() if high > 100 * low else axes.minorticks_on()
    axes.tick_params(axis="x", which="minor", bottom=False)
