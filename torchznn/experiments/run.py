"""The folder of one run, and everything that a task writes into it."""

import contextlib
import functools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchznn.core.files import atomic
from torchznn.core.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter

Metrics = dict[str, float | int | str | bool]

MAX_CURVE_POINTS = 1000


class Run:
    """What a task `(config, run) -> Metrics` gets: the `folder`, the `device`, and ways to record its work."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device

    @functools.cached_property
    def writer(self) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self.folder))

    def save(self, name: str, result: Result) -> None:
        """Write `name`.npz."""
        result.save(self.folder / f"{name}.npz")

    def figure(self, name: str, figure: "Figure") -> None:
        """Write `name`.png and show it in TensorBoard as figures/`name`."""
        from matplotlib import pyplot
        from tensorboard.compat.proto.summary_pb2 import Summary

        path = self.folder / f"{name}.png"
        with atomic(path) as scratch:
            figure.savefig(scratch, format="png", dpi=110)
        pyplot.close(figure)
        image = Summary.Image(encoded_image_string=path.read_bytes())
        self.writer._get_file_writer().add_summary(
            Summary(value=[Summary.Value(tag=f"figures/{name}", image=image)]), 0
        )

    def curve(self, tag: str, values: Tensor) -> None:
        """Log `values` (T, *batch) against the row number; a batch logs its largest member."""
        series = values.detach().reshape(len(values), -1).amax(1).tolist()
        stride = math.ceil(len(series) / MAX_CURVE_POINTS)
        for step in sorted({*range(0, len(series), stride), len(series) - 1}):
            self.writer.add_scalar(tag, series[step], step)

    @contextlib.contextmanager
    def progress(self, description: str) -> Iterator[Callable[[float], None]]:
        """A bar on a terminal; call what it yields with the share that is done."""
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
            task = bar.add_task(escape(description), total=1.0)
            yield lambda share: bar.update(task, completed=share)

    def finish(self, settings: Mapping[str, Any], metrics: Metrics) -> None:
        """Write metrics.json, and the settings with the final metrics for TensorBoard's HParams tab."""
        with atomic(self.folder / "metrics.json") as scratch:
            scratch.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
        numbers = {f"final/{name}": value for name, value in metrics.items() if not isinstance(value, str)}
        self.writer.add_hparams(dict(settings), numbers, run_name=".")

    def close(self) -> None:
        if "writer" in self.__dict__:
            self.writer.close()
