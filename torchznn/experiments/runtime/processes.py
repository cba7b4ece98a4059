"""Which process this is, among those of DDP or the workers of a sweep."""

import multiprocessing
import os
import re
from collections.abc import Mapping
from typing import Any


def is_distributed(trainer: Mapping[str, Any]) -> bool:
    """Whether arguments of Lightning's Trainer may ask for more than one process."""
    return trainer.get("devices", 1) != 1 or trainer.get("num_nodes", 1) != 1


def join(trainer: Mapping[str, Any]) -> None:
    """Take srun's number for this process as its rank. Without DDP, the tasks of srun are runs of their own."""
    if is_distributed(trainer) and int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "SLURM_PROCID" in os.environ:
        os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])


def is_primary() -> bool:
    """Whether this is the first process, or the only one."""
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK"]
    return all(os.environ.get(name, "0") == "0" for name in names)


def starts_its_own_processes(trainer: Mapping[str, Any]) -> bool:
    """Whether a cluster's variables say nothing about this fit: it has one process, or is SLURM's only task."""
    return not is_distributed(trainer) or ("SLURM_NTASKS" in os.environ and "RANK" not in os.environ)


def worker_number(trainer: Mapping[str, Any]) -> int | None:
    """This process's number among those that share the machine's GPUs; None if it is alone."""
    if is_distributed(trainer):
        return int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    if worker := re.fullmatch(r"LokyProcess-(\d+)", multiprocessing.current_process().name):
        return int(worker[1]) - 1
    return None
