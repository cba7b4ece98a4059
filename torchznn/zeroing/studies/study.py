"""What `compare` returns."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.csv_writer import write_csv
from torchznn.core.io.files import PathLike, atomic
from torchznn.core.results.base import Result
from torchznn.core.results.plotting import line_style, plain
from torchznn.core.results.solution import Solution
from torchznn.zeroing.studies import latex

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMNS = ("settling_time", "steady_error", "effort", "success")
MEASURES = {"residual": "Residual", "error": "Error", "distance": "Distance to the solution"}
FIGURE_FORMATS = (".pdf", ".eps", ".svg", ".png")
# In inches: a journal's column and its page.
_COLUMN, _PAGE = 3.5, 7.16
_FONT = 8
# Errors are shown up to this many times the largest at the start.
_GROWTH = 1e6


@dataclass(repr=False, eq=False)
class Study(Result, kind="zeroing.study"):
    """Models by noises by starts. Printing it shows the table.

    Attributes:
        t: the times of the curves, (T,).
        models: their names.
        noises: their names; one empty name if the models ran as they were.
        errors: `errors[model][noise]`, by position, is the error of each start, (T, starts).
        figures: the table's columns by name, each (models, noises); and "floor", the steady error that the solver's
            own error could explain.
        threshold: the error below which a run has settled.
        measure: which error that is.
        solutions: `solutions[model, noise]`, by name. They are not saved.

    >>> study = tz.compare({"ZNN": tz.ZNN(tz.Inverse([[2.0]]), gain=10.0)}, [[0.0]], [0.0, 5.0])
    >>> round(study.to_pandas()["settling_time"].item(), 4), study.to_pandas()["at_floor"].item()
    (0.6908, True)
    """

    t: Tensor
    models: list[str]
    noises: list[str]
    errors: list[list[Tensor]]
    figures: dict[str, Tensor]
    threshold: float
    measure: str
    solutions: dict[tuple[str, str], Solution] = field(default_factory=dict, metadata={"stored": False})

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each model and noise. Each figure is the median over the starts that have one.

        `settling_time` is the time from which the error stays below the threshold, and `success` the share of the
        starts that have one. `steady_error` is the error's root mean square over the last fifth of the run, and
        `at_floor` says that it is only the solver's own error. `effort` is ∫‖y'‖²dt.
        """
        import pandas as pd

        index = pd.MultiIndex.from_product([self.models, self.noises], names=["model", "noise"])
        table = pd.DataFrame({name: values.flatten().numpy() for name, values in self.figures.items()}, index)
        table.insert(2, "at_floor", table["steady_error"] <= table.pop("floor"))
        return table.droplevel("noise") if self.noises == [""] else table

    def __repr__(self) -> str:
        return str(self.to_pandas().to_string(float_format=lambda value: f"{value:.3g}"))

    def to_latex(self) -> str:
        """The table as a `tabular`, which needs the package booktabs."""
        return latex.table(self.to_pandas(), self.threshold)

    def draw(self, axes: "Axes", noise: str | None = None, models: list[str] | None = None) -> None:
        """Draw the `models`' errors under one `noise`: the median of the starts, in a band from least to largest."""
        if noise is not None and noise not in self.noises:
            raise InputError(f"noise must be one of the names {self.noises}; got {noise!r:.80}.")
        if strange := [name for name in models or [] if name not in self.models]:
            raise InputError(f"models must be a list of the names {self.models}; got {strange!r:.80}.")
        column, t = 0 if noise is None else self.noises.index(noise), self.t.numpy()
        for row, name in enumerate(self.models):
            if models is not None and name not in models:
                continue
            errors = self.errors[row][column].nan_to_num(math.nan, math.nan).clamp(self._bottom() / 100, 1e150)
            least, median, largest = errors.nanquantile(errors.new_tensor([0, 0.5, 1]), 1).numpy()
            style = line_style(row)
            axes.semilogy(t, median, label=plain(name), **style)
            if errors.shape[1] > 1:
                axes.fill_between(t, least, largest, color=style["color"], alpha=0.15, linewidth=0)
        axes.set_xlim(t[0], t[-1])
        # A model that diverges must not flatten the others.
        first = max(float(row[column][0].nan_to_num(0, 0).max()) for row in self.errors)
        axes.autoscale(axis="y")
        low, high = axes.get_ylim()
        bottom, ceiling = max(low, self._bottom()), min(high, _GROWTH * max(first, self.threshold))
        if bottom < ceiling:
            axes.set_ylim(bottom, ceiling)
        axes.minorticks_off()

    def _bottom(self) -> float:
        """Where the axis ends: below every solver's floor here, so that smaller errors leave the picture."""
        floors = self.figures["floor"]
        return float(floors[floors > 0].min()) / 100 if (floors > 0).any() else 1e-16

    def plot(self) -> "Figure":
        """A panel for each noise, at the width of a journal's column or page."""
        from matplotlib import pyplot

        count = len(self.noises)
        columns = 2 if count == 4 else min(count, 3)
        rows = math.ceil(count / columns)
        size = (_COLUMN if count == 1 else _PAGE, 2.15 * rows + 0.4)
        figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
        for place, (axes, noise) in enumerate(zip(grid.flat, self.noises, strict=False)):
            self.draw(axes, noise)
            axes.grid(alpha=0.25, linewidth=0.5)
            axes.tick_params(labelsize=_FONT)
            axes.set_xlabel("Time $t$", fontsize=_FONT)
            if noise:
                letter = f"({chr(ord('a') + place)}) " if 1 < count <= 26 else ""
                axes.set_title(letter + ("No noise" if noise == "none" else f"Noise: {plain(noise)}"), fontsize=_FONT)
        for axes in grid[:, 0]:
            axes.set_ylabel(MEASURES[self.measure], fontsize=_FONT)
        for unused in grid.flat[count:]:
            unused.remove()
        figure.legend(
            grid[0, 0].lines,
            map(plain, self.models),
            loc="outside upper center",
            ncols=min(len(self.models), 2 if count == 1 else 5),
            fontsize=_FONT,
            frameon=False,
        )
        return figure

    def save(self, path: PathLike) -> None:
        """Write the table (.tex, .csv), the figure (.pdf, .eps, .svg, .png), or all numbers (.mat, .npz)."""
        suffix = Path(path).suffix.lower()
        if suffix == ".csv":
            write_csv(Path(path), self.to_pandas())
        elif suffix in (".tex", ".mat", *FIGURE_FORMATS):
            with atomic(path) as scratch:
                if suffix == ".tex":
                    scratch.write_text(self.to_latex(), encoding="utf-8")
                elif suffix == ".mat":
                    self._save_matlab(scratch)
                else:
                    self._save_figure(scratch, suffix[1:])
        elif suffix in (".npz", ""):
            super().save(path)
        else:
            formats = ", ".join([".tex", ".csv", *FIGURE_FORMATS, ".mat"])
            raise InputError(f"A study is saved as {formats} or .npz; got {Path(path).name!r:.80}.")

    def _save_figure(self, path: Path, kind: str) -> None:
        from matplotlib import pyplot, rc_context

        figure = self.plot()
        try:
            # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
            with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
                figure.savefig(path, format=kind, dpi=300)
        finally:
            pyplot.close(figure)

    def _save_matlab(self, path: Path) -> None:
        from scipy.io import savemat

        curves = np.empty((len(self.models), len(self.noises)), dtype=object)
        for row, column in np.ndindex(curves.shape):
            curves[row, column] = self.errors[row][column].numpy()
        variables: dict[str, Any] = {name: values.numpy() for name, values in self.figures.items()}
        variables["at_floor"] = torch.le(self.figures["steady_error"], self.figures["floor"]).numpy()
        variables["solver_floor"] = variables.pop("floor")
        variables |= {name: np.array(getattr(self, name), dtype=object) for name in ("models", "noises")}
        with path.open("wb") as stream:
            savemat(
                stream,
                {"t": self.t.numpy(), "errors": curves, "threshold": self.threshold, **variables},
                oned_as="column",
            )
