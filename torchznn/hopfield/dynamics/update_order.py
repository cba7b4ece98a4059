"""Which neurons are updated when, and exact serial updates in blocks."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import as_tensor, choice, count
from torchznn.hopfield.weights.exact import Frame

#: The neurons in a block of serial updates. A wider block needs fewer products, and more rounds of iteration.
WIDE_BLOCK = 128
NARROW_BLOCK = 64
#: Up to this many members, a batch takes wide blocks.
SMALL_BATCH = 16
#: Between these sizes, a dot product compares signs faster than torch.equal, and in float32 still exactly.
DOT_PRODUCT_SIZES = (2048, 2**24)


class Order:
    """A checked mode and order. A sweep is one pass through the order, or one parallel step.

    Attributes:
        length: the time steps in a sweep.
        neurons: the order, on the CPU; None if it is parallel or random.
        cuts: the places that cut a sweep into stretches in which no neuron comes twice, with its end.
    """

    def __init__(self, size: int, mode: str, order: Any = None, seed: int = 0) -> None:
        self.mode = choice(mode, "mode", ("serial", "parallel"))
        self.seed = count(seed, "seed", 0)
        self.parallel = mode == "parallel"
        if self.parallel and order is not None:
            raise InputError('Parallel mode updates all neurons at once and takes no order; use mode="serial".')
        if isinstance(order, str):
            choice(order, "An order given by name", ["random"])
        self.random = isinstance(order, str) and size > 1
        self.neurons: Tensor | None = None
        self.length = 1 if self.parallel else size
        self.cuts = [self.length]
        if order is not None and not isinstance(order, str):
            self.neurons = _checked(order, size)
            self.length = len(self.neurons)
            self.cuts = _cuts(self.neurons.tolist())
        elif not self.parallel and not self.random:
            self.neurons = torch.arange(size, device="cpu")

    @property
    def repeats_neurons(self) -> bool:
        """Whether a sweep updates some neuron twice. A cycle may then be shorter than a sweep."""
        return len(self.cuts) > 1

    def updates(self) -> list[int | None]:
        """The neuron of each time step in a sweep of a definite order; None is all at once."""
        return [None] if self.neurons is None else self.neurons.tolist()

    def sweeps(self) -> Iterator[Tensor | None]:
        """The neurons of each sweep."""
        if not self.random:
            return itertools.repeat(self.neurons)
        generator = torch.Generator().manual_seed(self.seed)
        return (torch.randperm(self.length, generator=generator, device="cpu") for _ in itertools.count())


def _checked(order: Any, size: int) -> Tensor:
    neurons = as_tensor(order, "order", torch.float64, torch.device("cpu"), real=True)
    if neurons.ndim != 1 or set(neurons.tolist()) != set(range(size)):
        raise InputError(
            f'order must be "random", or list each of the neurons 0 to {size - 1} at least once and nothing else; '
            f"got {order!r:.80}."
        )
    return neurons.long()


def _cuts(neurons: list[int]) -> list[int]:
    cuts: list[int] = []
    seen: set[int] = set()
    for place, neuron in enumerate(neurons):
        if neuron in seen:
            cuts.append(place)
            seen = set()
        seen.add(neuron)
    return [*cuts, len(neurons)]


def update_in_turn(frame: Frame, x: Tensor, neurons: Tensor) -> Tensor:
    """The states (n, B) after distinct `neurons` have been updated one after another.

    One product gives the fields of a block of neurons. Each of them also feels the flips before it in the block, so
    the block's lower triangle is iterated: round k makes the first k neurons right, and a round that changes nothing
    has them all right.
    """
    x = x.to(frame.weights.dtype, copy=True)
    first = int(neurons[0])
    consecutive = bool((neurons.diff() == 1).all())
    neurons = neurons.to(x.device)
    width = WIDE_BLOCK if x.shape[1] <= SMALL_BATCH else NARROW_BLOCK
    for start in range(0, len(neurons), width):
        stop = min(start + width, len(neurons))
        block = slice(first + start, first + stop) if consecutive else neurons[start:stop]
        rows, old = frame.weights[block], x[block]
        fields = torch.addmm(frame.bias[block], rows, x)
        new = fields.sign()
        if _equal(new, old):
            continue
        earlier = rows[:, block].tril(-1)
        # Take out what the earlier neurons of the block gave with their old values, and put in their new ones.
        fields.addmm_(earlier, old, alpha=-1)
        while not _equal(new, again := torch.addmm(fields, earlier, new).sign_()):
            new = again
        x[block] = new
    return x


def _equal(a: Tensor, b: Tensor) -> bool:
    if DOT_PRODUCT_SIZES[0] < a.numel() < DOT_PRODUCT_SIZES[1]:
        return float(a.flatten() @ b.flatten()) == a.numel()
    return torch.equal(a, b)
