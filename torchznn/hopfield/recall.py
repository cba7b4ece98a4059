"""Measuring an associative memory: corrupted probes, and recall against load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.results.base import Result, table, to_numpy
from torchznn.core.results.plotting import panels
from torchznn.core.tensors import as_tensor, choice, count, positive
from torchznn.hopfield.discrete import DiscreteHopfield
from torchznn.hopfield.learning_rules import MAX_NEURONS, RULES
from torchznn.hopfield.states import as_states, random_states

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: A recall counts if no more than 2.5% of its neurons are wrong.
RECALLED = 0.95
MAX_LOAD = 2.0


def corrupt(patterns: Any, noise: float, seed: int = 0) -> Tensor:
    """Probes (*batch, n): each pattern with round(noise·n) neurons, chosen at random, flipped.

    Args:
        patterns: (*batch, n), of ±1.
        noise: the share of neurons to flip, from 0 to 1.
        seed: of the choice.

    >>> tz.hopfield.corrupt(torch.ones(3, 10), 0.2).sum(1).tolist()
    [6.0, 6.0, 6.0]
    """
    states = as_states(patterns, "patterns")
    if positive(noise, "noise", zero=True) > 1:
        raise InputError(f"noise is the share of neurons to flip, from 0 to 1; got {noise}.")
    generator = torch.Generator().manual_seed(count(seed, "seed", 0))
    draws = torch.rand(states.shape, generator=generator, dtype=torch.float32, device="cpu")
    chosen = draws.topk(round(float(noise) * states.shape[-1]), sorted=False).indices.to(states.device)
    return states.scatter(-1, chosen, -states.gather(-1, chosen))


@dataclass(repr=False, eq=False)
class Capacity(Result, kind="hopfield.capacity"):
    """Recall against load, as `capacity` measured it.

    Attributes:
        loads: patterns per neuron, (L,).
        overlap: by rule, the mean of xᵀp / n between the final states and their patterns, (L,).
        recalled: by rule, the share of probes that ended with an overlap of at least 0.95, (L,).
        neurons: n.
        noise: the share of each probe that was flipped.

    >>> tz.hopfield.capacity(100, [0.05, 0.5], ["hebb"], trials=1).limits
    {'hebb': 0.05}
    """

    loads: Tensor
    overlap: dict[str, Tensor]
    recalled: dict[str, Tensor]
    neurons: int
    noise: float

    @property
    def limits(self) -> dict[str, float]:
        """By rule, the highest load up to which at least half of the probes were recalled; 0 if there is none."""
        return {rule: float((self.loads * (share >= 0.5).cumprod(0)).max()) for rule, share in self.recalled.items()}

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each load."""
        measures = {"overlap": self.overlap, "recalled": self.recalled}
        return table(self.loads, "load", {f"{k} {rule}": v for k, by in measures.items() for rule, v in by.items()})

    def plot(self) -> "Figure":
        """The share of probes recalled and the mean overlap, against the load."""
        figure, axes = panels(1, 2)
        titles = {"Share of probes recalled": self.recalled, "Mean overlap with the pattern": self.overlap}
        for panel, (title, curves) in zip(axes, titles.items(), strict=True):
            for rule, values in curves.items():
                panel.plot(to_numpy(self.loads), to_numpy(values), marker=".", label=rule)
            panel.set(xlabel="patterns per neuron", title=title, ylim=(-0.03, 1.03))
        axes[1].legend(loc="lower left")
        figure.suptitle(f"{self.neurons} neurons, {self.noise:.0%} of each probe flipped")
        return figure


def capacity(
    neurons: int,
    loads: Any,
    rules: Sequence[str] = tuple(RULES),
    *,
    noise: float = 0.1,
    trials: int = 3,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Callable[[float], None] | None = None,
) -> Capacity:
    """Store round(load·n) random patterns, and recall each serially from a corrupted probe.

    Args:
        neurons: n.
        loads: patterns per neuron, (L,), above 0 and up to 2.
        rules: the learning rules to compare, on the same patterns and probes.
        noise: the share of each probe to flip.
        trials: sets of patterns for each load.
        seed: of the patterns and the probes.
        device: where the networks run.
        progress: called with the share of the work that is done.

    >>> found = tz.hopfield.capacity(100, [0.05, 0.3], trials=1)
    >>> found.recalled["hebb"][0].item(), found.recalled["hebb"][1].item() < found.recalled["projection"][1].item()
    (1.0, True)
    """
    n, trials = count(neurons, "neurons"), count(trials, "trials")
    wanted = as_tensor(loads, "loads", torch.float64, torch.device("cpu"), real=True).flatten()
    if not len(wanted) or wanted.min() <= 0 or wanted.max() > MAX_LOAD:
        raise InputError(f"loads are patterns per neuron, above 0 and up to {MAX_LOAD:g}; got {loads!r:.80}.")
    if n > MAX_NEURONS:
        raise InputError(f"neurons is {n:,}, and the limit is {MAX_NEURONS:,}.")
    names = [choice(rule, "rule", RULES) for rule in ([rules] if isinstance(rules, str) else rules)]
    if not names:
        raise InputError(f"rules must name at least one of {', '.join(RULES)}.")
    sizes = (wanted * n).round().clamp(min=1).unique()
    generator = torch.Generator().manual_seed(count(seed, "seed", 0))
    overlap = {rule: torch.zeros_like(sizes) for rule in names}
    recalled = {rule: torch.zeros_like(sizes) for rule in names}
    for index, size in enumerate(sizes.long().tolist()):
        for _ in range(trials):
            patterns = random_states(size, n, generator).to(device, torch.float64)
            probes = corrupt(patterns, noise, int(torch.randint(2**31, (), generator=generator, device="cpu")))
            for rule in overlap:
                found = (DiscreteHopfield.from_patterns(patterns, rule).run(probes).state * patterns).mean(1)
                overlap[rule][index] += float(found.mean())
                recalled[rule][index] += float((found >= RECALLED).double().mean())
        if progress is not None:
            progress(float(sizes[: index + 1].sum() / sizes.sum()))
    overlap, recalled = ({rule: total / trials for rule, total in sums.items()} for sums in (overlap, recalled))
    return Capacity(sizes / n, overlap, recalled, n, float(noise))
