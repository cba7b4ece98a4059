"""The two commands. A config names its task, a function `(config, run) -> Metrics`, and this runs it."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchznn.core.errors import InputError, TorchZNNError
from torchznn.experiments.run import Metrics, Run

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def build(node: DictConfig, **arguments: Any) -> Any:
    """The object that a config node describes, from plain lists and dicts, raising our own errors unwrapped."""
    try:
        return hydra.utils.instantiate(node, **arguments, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, TorchZNNError):
            raise cause from None
        raise InputError(" ".join(str(error).split())) from error


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device={name} is not available here; use auto, cpu or a CUDA device that exists.") from error


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}.{key}".lstrip("."))
    elif value is not None:
        yield prefix, value if isinstance(value, int | float | bool) else f"{value!s:.80}"


def execute(config: DictConfig, folder: Path) -> Metrics:
    """Run the config's task, with `folder` as its run folder."""
    import matplotlib

    matplotlib.use("Agg")
    folder.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(config, folder / "config.yaml", resolve=True)
    run = Run(folder, choose_device(config.device))
    try:
        metrics = hydra.utils.get_method(f"torchznn.experiments.{config.task}")(config, run)
        run.finish(dict(_flatten(OmegaConf.to_container(config, resolve=True))), metrics)
    finally:
        run.close()
    return metrics


def _job(config: DictConfig) -> Any:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    folder = Path(HydraConfig.get().runtime.output_dir)
    try:
        metrics = execute(config, folder)
    except (TorchZNNError, OmegaConfBaseException) as error:
        raise CompactHydraException(str(error)) from None
    table = Table("metric", "value")
    for name, value in metrics.items():
        table.add_row(Text(name), Text(f"{value:.4g}" if isinstance(value, float) else str(value)))
    Console().print(table)
    sys.stdout.write(f"Saved in {folder}\n")
    return metrics.get(config.objective)


def simulate() -> None:
    hydra.main(str(CONFIGS), "simulate", version_base="1.3")(_job)()


def train() -> None:
    hydra.main(str(CONFIGS), "train", version_base="1.3")(_job)()
