"""The states of a run over time. One is kept for each stretch of steps, and the others are filled in on demand."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.core.errors import InputError

MAX_RECORDED = 2**28


class Stretch(NamedTuple):
    """Time steps in which no neuron is updated twice, and the states (n, B) after them. None is all neurons at once."""

    neurons: Tensor | None
    state: Tensor

    def unfold(self, before: Tensor) -> Tensor:
        """The states (steps, B, n) after each step: a neuron has its new value from its turn on."""
        if self.neurons is None:
            return self.state.T[None]
        steps = torch.arange(len(self.neurons), device=before.device)
        turn = steps.new_zeros(len(before)).index_put_((self.neurons.to(before.device),), steps)
        return torch.where((turn <= steps[:, None])[:, None], self.state.T, before.T)


def trajectory(start: Tensor, stretches: list[Stretch], dtype: torch.dtype) -> Tensor:
    """The states (steps + 1, B, n) from the start (n, B) on."""
    steps = sum(1 if stretch.neurons is None else len(stretch.neurons) for stretch in stretches)
    require_room((steps + 1) * start.numel())
    states = start.new_empty(steps + 1, *start.T.shape, dtype=dtype)
    states[0] = start.T
    before = start.to(torch.int8)
    done = 1
    for stretch in stretches:
        block = stretch.unfold(before)
        states[done : done + len(block)] = block
        before = stretch.state
        done += len(block)
    return states


def require_room(entries: int) -> None:
    if entries > MAX_RECORDED:
        raise InputError(
            f"The record of this run would hold more than {MAX_RECORDED:,} numbers, which is the limit. "
            "Record fewer starts or fewer steps, or leave out the trajectory."
        )
