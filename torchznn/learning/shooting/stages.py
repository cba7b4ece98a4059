"""The members of a fit between its stages, and the way into a stage and out of it."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchznn.learning.shooting.dynamics import Dynamics
from torchznn.learning.shooting.problem import Iterate, Shooting, first_states
from torchznn.learning.shooting.series import Series

#: The rows to which a first state is fitted.
STARTING_ROWS = 40


class Stage(NamedTuple):
    """Up to `epochs` steps on means of `factor` samples, in windows of `length` that hold up to `rows` errors."""

    factor: int
    length: int
    rows: int
    epochs: int


@dataclass
class Members:
    """M models that step over `factor` samples: their weights (M, P) and the precisions of their penalties.

    `starts` (M, pieces, n) holds the state at the first row of each piece of the series.
    """

    weights: Tensor
    precision: Tensor
    starts: Tensor
    factor: int

    def select(self, members: Tensor | list[int]) -> "Members":
        return Members(self.weights[members], self.precision[members], self.starts[members], self.factor)


def fitted_firsts(dynamics: Dynamics, weights: Tensor, series: Series, tiles: Tensor, guess: Tensor | None) -> Tensor:
    """The states (M, B, n) that suit the first rows of these windows."""
    heads = torch.stack([tiles[:, 0], tiles[:, 1].minimum(tiles[:, 0] + STARTING_ROWS)], 1)
    guess = weights.new_zeros(len(weights), len(tiles), dynamics.states) if guess is None else guess
    return first_states(dynamics, weights, series.cut(heads), series.limits, guess)


def free_runs(dynamics: Dynamics, members: Members, series: Series) -> tuple[Tensor, Tensor]:
    """The states (M, N, n) and the outputs (M, N, ny) of one run over each piece."""
    weights, pieces = members.weights, series.pieces()
    x = weights.new_empty(len(weights), len(series.y), dynamics.states)
    y = weights.new_empty(len(weights), *series.y.shape)
    # Pieces of about one length run together.
    sizes = series.lengths.double().log2().long()
    for size in sizes.unique().tolist():
        runs = series.cut(pieces[sizes == size])
        for whole, part in zip((x, y), dynamics.run(weights, members.starts[:, sizes == size], runs.u), strict=True):
            whole[:, runs.rows[runs.inside]] = part[:, runs.inside]
    return x, y if series.limits is None else y.clamp(*series.limits)


def windows_of(series: Series, stage: Stage) -> Tensor:
    """The stage's windows: all of them, or as many as it affords from all over the series."""
    tiles = series.tiles(min(stage.length, max(stage.rows // series.y.shape[1], STARTING_ROWS)))
    affordable = max(round(stage.rows * len(tiles) / series.y.numel()), 2)
    if affordable >= len(tiles):
        return tiles
    return tiles[torch.linspace(0, len(tiles) - 1, affordable, device=tiles.device).round().long()]


def begin(problem: Shooting, series: Series, members: Members) -> Iterate:
    """The first iterate. Each window starts where the free run passes, or at a state that suits it better."""
    dynamics, weights = problem.dynamics, members.weights
    near = free_runs(dynamics, members, series)[0][:, problem.tiles[:, 0]].nan_to_num(0, 0, 0)
    fitted = fitted_firsts(dynamics, weights, series, problem.tiles, near)
    misses = [problem.start(weights, x, members.precision).errors.square().sum((2, 3)) for x in (near, fitted)]
    firsts = torch.where((misses[0] < misses[1].nan_to_num(torch.inf))[..., None], near, fitted)
    return problem.start(weights, firsts, members.precision)


def end(problem: Shooting, series: Series, members: Members, state: Iterate) -> Members:
    """The members with the weights of this iterate."""
    pieces = series.pieces()
    window = torch.searchsorted(problem.tiles[:, 0].contiguous(), pieces[:, 0].contiguous())
    window = window.clamp_max(len(problem.tiles) - 1)
    starts, trained = state.firsts[:, window], problem.tiles[window, 0] == pieces[:, 0]
    if not trained.all():
        guess = members.starts[:, ~trained]
        starts[:, ~trained] = fitted_firsts(problem.dynamics, state.weights, series, pieces[~trained], guess)
    return dataclasses.replace(members, weights=state.weights, precision=state.precision, starts=starts)


def solve(problem: Shooting, state: Iterate, epochs: int, tolerance: float, span: int) -> Iterate:
    """Up to `epochs` steps, until `span` of them change the loss by less than `tolerance`."""
    while len(state.losses) <= epochs and not state.converged(tolerance, span):
        state = problem.step(state)
    return state
