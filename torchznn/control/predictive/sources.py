"""The tensors that a plan depends on, beside the arguments of a step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchznn.control.predictive.backend import Placement
from torchznn.control.predictive.settings import Settings
from torchznn.learning.models.plants import Plant
from torchznn.learning.models.stepper import Stepper


class Sources:
    """A model's parameters and buffers, the settings that are tensors, and the history."""

    def __init__(self, model: Stepper, settings: Settings, past: Iterable[Tensor | None]) -> None:
        self._model = model
        self._tensors = [
            *model.parameters(),
            *model.buffers(),
            *settings.tensors(),
            *(x for x in past if x is not None),
        ]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._versions = [x._version for x in self._versioned]
        self._captures: bool | None = None

    def changed(self) -> bool:
        """Whether one of them has been written to."""
        return [x._version for x in self._versioned] != self._versions

    def want_gradients(self, arguments: Iterable[Tensor | None], where: Placement) -> bool:
        for x in (*arguments, *self._tensors):
            if x is not None and x.requires_grad:
                return True
        if self._captures is None:
            self._captures = captures_gradients(self._model, where)
        return self._captures


def captures_gradients(model: Stepper, where: Placement) -> bool:
    """Whether a plant's functions use a tensor that asks for a gradient; they need not be modules."""
    if not isinstance(model, Plant):
        return False
    x, u = (torch.ones(1, 1, size, dtype=where[0], device=where[1]) for size in (model.states, model.inputs))
    try:
        return model.field(x, u).requires_grad or model.readout(x).requires_grad
    except Exception:  # The first real evaluation reports what is wrong with them.
        return False
