"""What a run or a sweep ends with: a table on the terminal, and for a sweep summary.csv and comparison.png."""

import csv
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchznn.core.files import atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from torchznn.experiments.sweeps import Outcome

MAX_LABELS = 60
MAX_SHOWN_METRICS = 3


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def show(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table, in which nothing is taken for markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def _number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError):
        return math.nan


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) and math.isnan(_number(value))
    return f"'{value}" if risky else value


def summarise(outcomes: Sequence["Outcome"], varied: Sequence[str], folder: Path) -> None:
    """Write and print the table of a sweep, draw its figure, and list every failure."""
    objectives = list(dict.fromkeys(outcome.objective for outcome in outcomes if outcome.objective))
    names = list(dict.fromkeys([*objectives, *(name for outcome in outcomes for name in outcome.metrics)]))

    def row(outcome: "Outcome", metrics: Sequence[str]) -> list[Any]:
        status = "failed" if outcome.error else "done"
        return [outcome.job, *map(outcome.settings.get, varied), *map(outcome.metrics.get, metrics), status]

    with atomic(folder / "summary.csv") as scratch, scratch.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(
            ["job", *varied, *(f"final/{x}" if x in varied else x for x in names), "status", "folder", "error"]
        )
        writer.writerows(map(_as_text, [*row(outcome, names), outcome.folder, outcome.error]) for outcome in outcomes)
    shown = names[: max(MAX_SHOWN_METRICS, len(objectives))]
    show(["job", *varied, *shown, "status"], [row(outcome, shown) for outcome in outcomes])
    with atomic(folder / "comparison.png") as scratch:
        comparison(outcomes, varied).savefig(scratch, format="png", dpi=110)
    print(f"Saved in {folder}", flush=True)
    for outcome in outcomes:
        if outcome.error:
            settings = " ".join(f"{key}={outcome.settings[key]}" for key in varied if key in outcome.settings)
            print(f"Job {outcome.job} ({settings}) failed: {outcome.error}", file=sys.stderr)


def _score(outcome: "Outcome") -> float:
    return _number(outcome.metrics.get(outcome.objective))


def _label(outcome: "Outcome", keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={outcome.settings.get(key, '?')[-40:]}" for key in keys)


def _scale(values: Sequence[float]) -> str:
    known = [value for value in values if not math.isnan(value)]
    return "log" if known and min(known) > 0 and max(known) > 30 * min(known) else "linear"


def comparison(outcomes: Sequence["Outcome"], varied: Sequence[str]) -> "Figure":
    """The objective of each job: as curves against a numeric setting if there is one, and else as rows of dots.

    Jobs that differ only in their seed share a row or a curve, which then goes through their median.
    """
    from matplotlib.figure import Figure

    keys = [key for key in varied if key != "seed"] or list(varied)
    scored = [outcome for outcome in outcomes if not math.isnan(_score(outcome))]
    levels = {key: {_number(outcome.settings.get(key)) for outcome in scored} for key in keys if key != "seed"}
    numeric = [key for key, values in levels.items() if len(values) > 2 and not any(map(math.isnan, values))]
    along = max(numeric, key=lambda key: len(levels[key]), default=None)
    others = [key for key in keys if key != along]
    objectives = list(dict.fromkeys(outcome.objective for outcome in outcomes if outcome.objective))
    curves = along is not None and len(objectives) == 1 and len({_label(outcome, others) for outcome in scored}) <= 10
    series: dict[str, list[Outcome]] = {}
    for outcome in scored if curves else outcomes:
        label = _label(outcome, others if curves else keys) + f" ({outcome.objective})" * (len(objectives) > 1)
        series.setdefault(label, []).append(outcome)
    figure = Figure((8, 4.5 if curves else 1.3 + 0.26 * min(len(series), MAX_LABELS)), layout="constrained")
    axes = figure.subplots()
    name = objectives[0] if len(objectives) == 1 else "objective"
    if curves and along:
        _draw_curves(axes, series, along)
        axes.set(xlabel=along, ylabel=name)
    else:
        _draw_rows(axes, series)
        axes.set(xlabel=name)
    failed = sum(outcome.error is not None for outcome in outcomes)
    axes.set_title(f"{len(outcomes)} jobs" + f", of which {failed} failed" * bool(failed))
    axes.set(**{"yscale" if curves else "xscale": _scale([_score(outcome) for outcome in scored])})
    axes.grid(alpha=0.25)
    return figure


def _draw_curves(axes: "Axes", series: dict[str, list["Outcome"]], along: str) -> None:
    from statistics import median

    for label, members in series.items():
        points = [(_number(outcome.settings[along]), _score(outcome)) for outcome in members]
        places = sorted({x for x, _ in points})
        (line,) = axes.plot(places, [median(y for x, y in points if x == place) for place in places], label=label)
        axes.plot(*zip(*points, strict=True), "o", color=line.get_color(), markersize=4)
    axes.set_xscale(_scale([_number(outcome.settings[along]) for members in series.values() for outcome in members]))
    if len(series) > 1:
        for text in axes.figure.legend(loc="outside right upper", fontsize="small").get_texts():
            text.set_parse_math(False)


def _draw_rows(axes: "Axes", series: dict[str, list["Outcome"]]) -> None:
    for row, members in enumerate(series.values()):
        scores = [score for score in map(_score, members) if not math.isnan(score)]
        axes.plot(scores, [row] * len(scores), "o", color="C0", alpha=0.8)
        if not scores:
            failed = any(outcome.error for outcome in members)
            text = "failed" if failed else cell(members[0].metrics.get(members[0].objective))
            axes.text(
                0.01, row, text, color="C3" if failed else "C0", va="center", transform=axes.get_yaxis_transform()
            )
    stride = math.ceil(len(series) / MAX_LABELS)
    axes.set_yticks(range(len(series))[::stride], list(series)[::stride], fontsize="small", parse_math=False)
    axes.set_ylim(len(series) - 0.5, -0.5)
