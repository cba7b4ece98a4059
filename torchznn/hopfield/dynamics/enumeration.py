"""Following all 2ⁿ states of a small network at once.

A state is a number, and a sweep is a table that gives each number's successor. Indexing that table with itself takes
two sweeps at once, then four, and so on, so even the longest way to a cycle takes only n passes over the table.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.hopfield.dynamics.attractors import Attractors
from torchznn.hopfield.states import every_state
from torchznn.hopfield.weights.exact import Frame

MAX_NEURONS = 24

#: (neuron, time step) ↦ whether the neuron turns to +1, for every state by its number.
Rule = Callable[[int, int], Tensor]


def require_enumerable(neurons: int) -> None:
    if neurons > MAX_NEURONS:
        raise InputError(
            f"A complete map of {neurons} neurons would follow 2^{neurons} states, and the limit is {MAX_NEURONS} "
            "neurons. Use run on a sample of starts, or certify."
        )


def rule_of(frame: Frame) -> Rule:
    """The rule of a constant network. A field is the sum of a share from each half of the state."""
    weights = frame.weights
    half = len(weights) // 2
    first_halves = every_state(half, weights.device, weights.dtype)
    second_halves = every_state(len(weights) - half, weights.device, weights.dtype)
    first_share = weights[:, :half] @ first_halves.T + frame.bias
    minus_second_share = -weights[:, half:] @ second_halves.T
    return lambda neuron, step: (first_share[neuron, :, None] > minus_second_share[neuron]).flatten()


def enumerate_attractors(rule: Rule, n: int, updates: Sequence[int | None], device: torch.device) -> Attractors:
    """The attractors when `updates` repeats for ever; each names a neuron, or None for all at once."""
    successors, moved = _sweep_table(rule, n, updates, device)
    ends, on_a_cycle = _run_to_cycles(successors)

    # From here on, the states on cycles are known by their places among those states.
    recurrent = on_a_cycle.nonzero()[:, 0].int()
    place = on_a_cycle.cumsum(0, dtype=torch.int32) - 1
    attractor, is_least = _label_cycles(place[successors[recurrent]])
    labels = attractor.index_select(0, place.index_select(0, ends))
    codes = recurrent[is_least]

    periods = torch.bincount(attractor) * len(updates)
    # A state that a sweep brings back may have moved in between, and only one that has not is fixed.
    periods[~moved[codes]] = 1
    sizes, ranking = torch.bincount(labels).sort(descending=True, stable=True)
    rank = torch.empty_like(codes).index_put_((ranking,), torch.arange(len(codes), dtype=codes.dtype, device=device))
    mode = "parallel" if updates[0] is None else "serial"
    return Attractors(n, mode, periods[ranking], sizes, codes[ranking].long(), rank.index_select(0, labels), successors)


def _sweep_table(rule: Rule, n: int, updates: Sequence[int | None], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each state, where the `updates` take it, and whether any of them changed it."""
    successors = torch.arange(2**n, dtype=torch.int32, device=device)
    moved = torch.zeros(2**n, dtype=torch.bool, device=device)
    for step, neuron in enumerate(updates):
        bits = {i: 1 << (n - 1 - i) for i in (range(n) if neuron is None else [neuron])}
        new = successors & ~sum(bits.values())
        for i, bit in bits.items():
            turns_up = rule(i, step)
            new.add_(turns_up.index_select(0, successors) if step else turns_up, alpha=bit)
        moved |= new != successors
        successors = new
    return successors, moved


def _run_to_cycles(successors: Tensor) -> tuple[Tensor, Tensor]:
    """For each state, one on the cycle that it ends in, and whether it lies on a cycle itself.

    Fewer states can be reached after more sweeps, until only the cycles are left.
    """
    ends = successors
    count = len(successors)
    while True:
        reached = torch.zeros_like(successors, dtype=torch.bool)
        reached[ends] = True
        before, count = count, int(reached.count_nonzero())
        if count == before:
            return ends, reached
        ends = ends.index_select(0, ends)


def _label_cycles(ahead: Tensor) -> tuple[Tensor, Tensor]:
    """For each member of the permutation `ahead`, the number of its cycle, and whether it is the least member of it.

    Each member holds the least of a stretch of its cycle, and the stretches double until that changes nothing.
    """
    members = torch.arange(len(ahead), dtype=torch.int32, device=ahead.device)
    least = members
    while not torch.equal(least, smaller := torch.minimum(least, least[ahead])):
        least = smaller
        ahead = ahead[ahead]
    is_least = least == members
    return (is_least.cumsum(0, dtype=torch.int32) - 1)[least], is_least
