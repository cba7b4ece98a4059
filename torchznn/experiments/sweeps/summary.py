"""What a sweep ends with: a table on the terminal, summary.csv and comparison.png."""

import csv
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchznn.core.io.files import atomic
from torchznn.experiments.runtime.terminal import show
from torchznn.experiments.sweeps.figure import comparison, number
from torchznn.experiments.sweeps.outcome import Outcome

MAX_SHOWN_METRICS = 3


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) and math.isnan(number(value))
    return f"'{value}" if risky else value


def summarise(outcomes: Sequence[Outcome], varied: Sequence[str], folder: Path) -> None:
    """Write and print the table of a sweep, draw its figure, and list every failure."""
    objectives = list(dict.fromkeys(outcome.objective for outcome in outcomes if outcome.objective))
    names = list(dict.fromkeys([*objectives, *(name for outcome in outcomes for name in outcome.metrics)]))

    def row(outcome: Outcome, metrics: Sequence[str]) -> list[Any]:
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
