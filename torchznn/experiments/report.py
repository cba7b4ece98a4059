"""What a run or a sweep ends with: a table on the terminal, and for a sweep summary.csv and comparison.png."""

import csv
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchznn.core.files import atomic
from torchznn.experiments.comparison import comparison, number

if TYPE_CHECKING:
    from torchznn.experiments.sweeps import Outcome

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


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) and math.isnan(number(value))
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
