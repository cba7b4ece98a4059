"""A sweep's settings, checked before its first job starts."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from torchznn.core.errors import InputError
from torchznn.experiments.runtime.earlier_runs import named_files
from torchznn.experiments.runtime.overrides import explain
from torchznn.experiments.runtime.startup import checked_settings


def check_sweep(config: DictConfig, overrides: Sequence[Override], loader: ConfigLoader) -> set[Path]:
    """Raise if a job's settings do not compose or do not fit its schema. Returns the files that they name.

    Hydra's basic sweeper composes each batch only when its turn comes, and Optuna's sweeper none.
    """
    files: set[Path] = set()
    for job in _samples(overrides, loader):
        try:
            composed = loader.load_sweep_config(config, job)
        except HydraException as error:
            raise InputError(explain(error, str(config.hydra.job.config_name), job)) from error
        files |= named_files(checked_settings(composed))
    return files


def _samples(overrides: Sequence[Override], loader: ConfigLoader) -> Iterator[list[str]]:
    """Jobs in which each listed value meets each combination of the groups' options.

    The options decide which settings exist and what types they have, so the other combinations would show no more.
    """
    lines = {override.get_key_element(): _lines(override) for override in overrides}
    groups = {override.get_key_element() for override in overrides if loader.get_group_options(override.key_or_group)}
    longest = max((len(choices) for key, choices in lines.items() if key not in groups), default=1)
    for options in itertools.product(*(lines[key] for key in groups)):
        chosen = dict(zip(groups, options, strict=True))
        for turn in range(longest):
            yield [chosen.get(key) or choices[turn % len(choices)] for key, choices in lines.items()]


def _lines(override: Override) -> list[str]:
    """The override once for each value that it lists. One value stands for a range or an interval."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if override.is_interval_sweep():
        return [f"{key}={override.value().start}"]  # type: ignore[union-attr]
    values = override.sweep_string_iterator()
    lines = [f"{key}={value}" for value in itertools.islice(values, 1 if override.is_range_sweep() else None)]
    if not lines:
        raise InputError(f"{override.input_line} lists no value, so the sweep has no job.")
    return lines
