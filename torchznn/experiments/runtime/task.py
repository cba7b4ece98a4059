"""The task that a config names, and the check of the config against that task's schema."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from torchznn.core.errors import InputError
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.experiments.runtime.schema import Settings, conform

Task = Callable[[Any, Run], Metrics]

_TASKS = Path(__file__).parents[1] / "tasks"


def checked_task(config: DictConfig) -> Task:
    """The config's task, once the config has been converted to the types of the task's schema."""
    conform(config, Settings)
    task = _find(config.task)
    if schema := schema_of(task):
        conform(config, schema)
    return task


def schema_of(task: Task) -> type | None:
    """The dataclass that annotates the task's first argument, if it has one."""
    annotation = next((item.annotation for item in inspect.signature(task).parameters.values()), None)
    if isinstance(annotation, str):
        annotation = getattr(inspect.getmodule(task), annotation, None)
    return annotation if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) else None


def _find(name: str) -> Task:
    """A function of a module in tasks/, one in papers/ under that prefix, or else one of the user's own."""
    module, _, function = name.rpartition(".")
    if module.startswith("papers."):
        module = f"torchznn.experiments.{module}"
    elif (_TASKS / f"{module}.py").is_file():
        module = f"torchznn.experiments.tasks.{module}"
    try:
        task = getattr(importlib.import_module(module), function, None) if module else None
    except ModuleNotFoundError as error:
        # A module that the task's own module imports is another matter.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        task = None
    if not callable(task):
        raise InputError(f"task={name} must be module.function, in torchznn.experiments.tasks or on Python's path.")
    return task
