"""Which of DDP's processes this one is."""

import os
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
