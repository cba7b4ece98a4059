"""What a sweep ends with: a table on the terminal, summary.csv and comparison.png."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchznn.core.io.csv_writer import write_csv
from torchznn.core.io.files import atomic
from torchznn.experiments.runtime.earlier_runs import spare
from torchznn.experiments.runtime.terminal import show
from torchznn.experiments.sweeps.figure import comparison
from torchznn.experiments.sweeps.outcome import Outcome

MAX_SHOWN_METRICS = 3


def summarise(outcomes: Sequence[Outcome], varied: Sequence[str], folder: Path) -> None:
    """Write and print the table of a sweep, draw its figure, and list every failure."""
    import pandas as pd

    objectives = list(dict.fromkeys(outcome.objective for outcome in outcomes if outcome.objective))
    names = list(dict.fromkeys([*objectives, *(name for outcome in outcomes for name in outcome.metrics)]))

    def row(outcome: Outcome, metrics: Sequence[str]) -> list[Any]:
        status = "failed" if outcome.error else "done"
        return [outcome.job, *map(outcome.settings.get, varied), *map(outcome.metrics.get, metrics), status]

    metric_names = [f"final/{name}" if name in varied else name for name in names]
    header = [*varied, *metric_names, "status", "folder", "error"]
    rows = [[*row(outcome, names)[1:], outcome.folder, outcome.error] for outcome in outcomes]
    jobs = pd.Index([outcome.job for outcome in outcomes], name="job")
    spare(folder, "summary.csv")
    write_csv(folder / "summary.csv", pd.DataFrame(rows, jobs, header, dtype=object))
    shown = names[: max(MAX_SHOWN_METRICS, len(objectives))]
    show(["job", *varied, *shown, "status"], [row(outcome, shown) for outcome in outcomes])
    spare(folder, "comparison.png")
    with atomic(folder / "comparison.png") as scratch:
        comparison(outcomes, varied).savefig(scratch, format="png", dpi=110)
    print(f"Saved in {folder}", flush=True)
    for outcome in outcomes:
        if outcome.error:
            settings = " ".join(f"{key}={outcome.settings[key]}" for key in varied if key in outcome.settings)
            print(f"Job {outcome.job} ({settings}) failed: {outcome.error}", file=sys.stderr)
