"""The members of a batch that a run could not finish."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.modes import to_numpy
from torchznn.core.results.solution import Solution

_NAMED_MEMBERS = 8


def _on_host(value: Any) -> np.ndarray:
    return to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)


def indices(mask: Any) -> list[tuple[int, ...]]:
    """The places at which a boolean tensor or array is true, as `SolverError.members` holds them."""
    return [tuple(index) for index in np.argwhere(_on_host(mask)).tolist()]


class Failures:
    """When and why the members of a batch of the shape `batch` failed.

    Attributes:
        times: the time of each member's failure, (*batch); infinite while it is alive.
    """

    def __init__(self, batch: Sequence[int]) -> None:
        self.times = np.full(tuple(batch), math.inf)
        self._trusted = self.times.copy()
        self._reasons = np.full(tuple(batch), "", dtype=object)

    @property
    def mask(self) -> np.ndarray:
        """Which members have failed, (*batch)."""
        return np.isfinite(self.times)

    def __bool__(self) -> bool:
        return bool(self.mask.any())

    def add(self, mask: Any, time: Any, reason: str, margin: float = 0.0) -> None:
        """Report the members in `mask`. They count as lost from `time` − `margin` on; the earliest report stands."""
        time = _on_host(time)
        earlier = _on_host(mask) & (time < self.times)
        self.times = np.where(earlier, time, self.times)
        self._trusted = np.where(earlier, time - margin, self._trusted)
        self._reasons[earlier] = reason

    def absorb(self, parts: "Failures") -> None:
        """Report each member for which one of its parts failed: the batch of `parts` has further dimensions."""
        for part in indices(parts.mask):
            time, member = parts.times[part], part[: self.times.ndim]
            self.add(self.mask_of([member]), time, parts._reasons[part], time - parts._trusted[part])

    def lost(self, time: float) -> np.ndarray:
        """The members whose state at `time` is not trusted."""
        return np.asarray(self._trusted <= time)

    def mask_of(self, members: Sequence[tuple[int, ...]] | None) -> np.ndarray:
        """The mask of the `members` of a `SolverError`. One that names none is about all."""
        mask = np.full(self.times.shape, members is None)
        for member in members or ():
            mask[member] = True
        return mask

    def mark(self, solution: Solution) -> Solution:
        """The solution with NaN for each failed member from its time on, and with `failed` and `failures` set."""
        failed = torch.from_numpy(np.asarray(self.mask)).to(solution.y.device)
        if not self:
            return dataclasses.replace(solution, failed=failed)
        times = to_numpy(solution.t).reshape(-1, *[1] * self.times.ndim)
        lost = torch.from_numpy((times >= self._trusted) & (times > times[0])).to(failed.device)

        def blank(values: Tensor) -> Tensor:
            return values.masked_fill(lost.view(*lost.shape, *[1] * (values.ndim - lost.ndim)), math.nan)

        failures = [
            {"member": member, "time": float(self.times[member]), "reason": self._reasons[member]}
            for member in indices(self.mask)
        ]
        return dataclasses.replace(solution.map(blank), failed=failed, failures=failures)


def members_error(solution: Solution) -> SolverError:
    """The error for a marked solution in which members failed."""
    assert solution.failed is not None
    members = [failure["member"] for failure in solution.failures]
    first = min(solution.failures, key=lambda failure: failure["time"])
    if solution.failed.ndim == 0:
        return SolverError(first["reason"], first["time"], solution)
    names = ", ".join(_name(member) for member in members[:_NAMED_MEMBERS])
    more = ", ..." if len(members) > _NAMED_MEMBERS else ""
    message = (
        f"{len(members)} of {solution.failed.numel()} members failed ({names}{more}). The error's partial holds the "
        f"others whole, and on_failure='mask' returns them. Member {_name(first['member'])}: {first['reason']}"
    )
    return SolverError(message, first["time"], solution, members)


def _name(member: tuple[int, ...]) -> str:
    return str(member[0] if len(member) == 1 else member)


def padded(error: SolverError, t: Tensor, batch: Sequence[int]) -> Solution:
    """The partial solution of a run that no member finished, filled up with NaN to all the times `t`."""
    partial: Solution = error.partial
    missing = len(t) - len(partial.t)

    def pad(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_full((missing, *values.shape[1:]), math.nan)])

    failures = Failures(batch)
    for failure in partial.failures:
        failures.add(failures.mask_of([failure["member"]]), failure["time"], failure["reason"])
    failures.add(True, float(partial.t[-1]) if error.time is None else error.time, str(error))
    return failures.mark(dataclasses.replace(partial.map(pad), t=t))
