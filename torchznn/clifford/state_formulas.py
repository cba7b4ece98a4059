"""Weights written as formulas in the state: each entry in t, in xi, or in xj."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.signals.formula import Formula

_VARIABLE = re.compile(r"\b(xi|xj|t)\b")
#: What people call a state in a formula.
STATE_LIKE = re.compile(r"\bx_?(?:[ij]|\d*)\b")


def mentions_state(value: Any, names: re.Pattern[str] = _VARIABLE) -> bool:
    """Whether a formula, or any in a table of them, holds xi or xj, or else one of the `names`."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UO" and mentions_state(value.tolist(), names)
    if isinstance(value, list | tuple):
        return any(mentions_state(entry, names) for entry in value)
    return isinstance(value, str) and bool(set(names.findall(value)) - {"t"})


class StateFormulas:
    """A function of (t, x). In entry (i, j), xi and xj are the states of those real neurons, or the norms of others."""

    def __init__(self, entries: Any, name: str) -> None:
        table = np.array(entries, dtype=object)
        self.shape, self.name = table.shape, name
        tables = {variable: np.zeros(table.shape, dtype=object) for variable in ("t", "xi", "xj")}
        for index, entry in np.ndenumerate(table):
            variables = set(_VARIABLE.findall(entry)) if isinstance(entry, str) else set()
            if len(variables) > 1:
                raise InputError(f"{name}{list(index)} is {entry!r:.80}, but may depend on only one of t, xi and xj.")
            tables[min(variables, default="t")][index] = _VARIABLE.sub("t", entry) if variables else entry
        self._of_time, self._of_target, self._of_source = (Formula(part, name) for part in tables.values())

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        neurons = (x[:, 0] if x.shape[1] == 1 else torch.linalg.vector_norm(x, dim=1)).double()
        total = self._of_time.values(t.double().reshape(1))[0]
        for axis, formulas in enumerate((self._of_target, self._of_source)):
            if not formulas.constant:
                # Every entry at every neuron's state, of which each keeps its own.
                values, own = formulas.values(neurons), min(axis, len(self.shape) - 1)
                total = total + (values.diagonal(0, 0, own + 1).movedim(-1, own) if self.shape else values.squeeze())
        return total
