"""The figure that compares the jobs of a sweep."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from torchznn.core.results.plotting import line_style, plain
from torchznn.experiments.sweeps.outcome import Outcome

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LABELS = 60
MAX_HISTORIES = 20


def number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError):
        return math.nan


def _score(outcome: Outcome) -> float:
    return number(outcome.metrics.get(outcome.objective))


def _label(outcome: Outcome, keys: Sequence[str]) -> str:
    return plain(", ".join(f"{key}={outcome.settings.get(key, '?')[-40:]}" for key in keys))


def _scale(values: Sequence[float]) -> str:
    known = [value for value in values if not math.isnan(value)]
    return "log" if known and min(known) > 0 and max(known) > 20 * min(known) else "linear"


def comparison(outcomes: Sequence[Outcome], varied: Sequence[str]) -> "Figure":
    """The objective of each job: as curves against a numeric setting if there is one, and else as rows of dots.

    Jobs that differ only in their seed share a row or a curve, which then goes through their median. Below are
    the jobs' error curves, if those are of one kind.
    """
    from matplotlib.figure import Figure

    keys = [key for key in varied if key != "seed"] or list(varied)
    scored = [outcome for outcome in outcomes if not math.isnan(_score(outcome))]
    levels = {key: {number(outcome.settings.get(key)) for outcome in scored} for key in keys if key != "seed"}
    numeric = [key for key, values in levels.items() if len(values) > 2 and not any(map(math.isnan, values))]
    along = max(numeric, key=lambda key: len(levels[key]), default=None)
    others = [key for key in keys if key != along]
    objectives = list(dict.fromkeys(outcome.objective for outcome in outcomes if outcome.objective))
    curves = along is not None and len(objectives) == 1 and len({_label(outcome, others) for outcome in scored}) <= 10
    series: dict[str, list[Outcome]] = {}
    for outcome in scored if curves else outcomes:
        label = _label(outcome, others if curves else keys) + f" ({outcome.objective})" * (len(objectives) > 1)
        series.setdefault(label, []).append(outcome)
    tags = {outcome.curve[0] for outcome in outcomes if outcome.curve}
    traced = [outcome for outcome in outcomes if outcome.curve and len(tags) == 1]
    heights = [4.0 if curves else 1.3 + 0.26 * min(len(series), MAX_LABELS)] + [4.0] * bool(traced)
    figure = Figure((9, sum(heights)), layout="constrained")
    # Subfigures, so that long labels in one panel do not squeeze the other.
    axes, *below = (
        part.subplots() for part in figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    )
    if traced:
        _draw_histories(below[0], traced, varied)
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


def _draw_curves(axes: "Axes", series: dict[str, list[Outcome]], along: str) -> None:
    for label, members in series.items():
        points = [(number(outcome.settings[along]), _score(outcome)) for outcome in members]
        places = sorted({x for x, _ in points})
        (line,) = axes.plot(places, [median(y for x, y in points if x == place) for place in places], label=label)
        axes.plot(*zip(*points, strict=True), "o", color=line.get_color(), markersize=4)
    axes.set_xscale(_scale([number(outcome.settings[along]) for members in series.values() for outcome in members]))
    if len(series) > 1:
        _legend(axes)


def _draw_rows(axes: "Axes", series: dict[str, list[Outcome]]) -> None:
    for row, members in enumerate(series.values()):
        scores = [score for score in map(_score, members) if not math.isnan(score)]
        axes.plot(scores, [row] * len(scores), "o", color="C0", alpha=0.8)
        if not scores:
            failed = any(outcome.error for outcome in members)
            text = "failed" if failed else plain(members[0].metrics.get(members[0].objective, ""))
            axes.text(
                0.01, row, text, color="C3" if failed else "C0", va="center", transform=axes.get_yaxis_transform()
            )
    stride = math.ceil(len(series) / MAX_LABELS)
    axes.set_yticks(range(len(series))[::stride], list(series)[::stride], fontsize="small")
    axes.set_ylim(len(series) - 0.5, -0.5)


def _draw_histories(axes: "Axes", traced: Sequence[Outcome], varied: Sequence[str]) -> None:
    shown = traced[:: math.ceil(len(traced) / MAX_HISTORIES)]
    for i, outcome in enumerate(shown):
        assert outcome.curve
        tag, axis, places, values = outcome.curve
        axes.plot(places, values, label=_label(outcome, varied) or str(outcome.job), **line_style(i))
    if any(value > 0 for outcome in shown if outcome.curve for value in outcome.curve[3]):
        axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel=axis, ylabel=plain(tag), title=f"{len(shown)} of the jobs" * (len(shown) < len(traced)))
    axes.grid(alpha=0.25)
    _legend(axes)


def _legend(axes: "Axes") -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
