"""The steps of fitting a `StateSpace`: a subspace model, neurons around it, a finer time scale, and the model."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from torchznn.learning.data.windows import Windows
from torchznn.learning.models.estimation import Statistics
from torchznn.learning.models.regressors import FREE
from torchznn.learning.models.state_space import StateSpace
from torchznn.learning.shooting.network import Network
from torchznn.learning.shooting.problem import Shooting
from torchznn.learning.shooting.series import Series
from torchznn.learning.shooting.stages import Members, Stage, begin, end, free_runs, solve, windows_of
from torchznn.learning.shooting.subspace import Subspace
from torchznn.learning.training.evidence import Prior

_TOLERANCE = 0.01
_LINEAR_SPAN, _SPAN = 3, 5
_FIRST_PRECISION = 1.0
#: Each time scale is this many times the next finer one. It is odd, so that a mean can be centred on a sample.
SCALE_RATIO = 3
_ROWS_FOR_EACH_STATE, _MOST_STARTING_ROWS = 4, 50


def series_for(model: StateSpace, records: Windows) -> Series:
    """The records in the model's own units."""
    lags = [delay + (not model.feedthrough) for delay in model.dead_time]
    return Series.of(records, model.output_units, model.input_units, lags, model.limits)


def linear_start(series: Series, subspace: Subspace, states: int, stage: Stage) -> tuple[Network, Members]:
    """Linear models with the subspace model's poles to begin with, fitted to the free run."""
    network = Network(states, series.u.shape[1], series.y.shape[1], 0, series.y.device)
    weights = network.stabilized(subspace.model(states).flatten(1), 1 - 2 / len(series.y))
    members = Members(weights, 0 * weights, weights.new_zeros(len(weights), len(series.lengths), states), stage.factor)
    problem = Shooting(network, series, windows_of(series, stage), Prior(network.groups))
    state = problem.start(weights, weights.new_zeros(len(weights), len(problem.tiles), states), members.precision)
    state = solve(problem, problem.solved_for(state, network.on_inputs()), stage.epochs, _TOLERANCE, _LINEAR_SPAN)
    members = end(problem, series, members, state)
    weights, starts = network.standardized(members.weights, state.x[:, problem.runs.inside], members.starts)
    return network, dataclasses.replace(members, weights=weights, starts=starts)


def with_neurons(linear: Network, members: Members, hidden: int, seed: int) -> tuple[Network, Members]:
    network = dataclasses.replace(linear, hidden=hidden)
    weights = network.around(linear.matrices(members.weights)[0], torch.Generator().manual_seed(seed))
    precision = _FIRST_PRECISION * (network.groups != FREE).to(weights.dtype).expand_as(weights)
    return network, dataclasses.replace(members, weights=weights, precision=precision)


def refined(network: Network, members: Members, series: Series, factor: int) -> Members:
    """The members on the time scale `factor`, which is theirs or a finer one. `series` has the log's own samples."""
    if factor == members.factor:
        return members
    coarse = series.coarser(members.factor)
    x = free_runs(network, members, coarse)[0]
    weights = network.refined(members.weights, x, coarse.u, members.factor // factor)
    return dataclasses.replace(members, weights=network.admissible(weights), factor=factor)


def trained(network: Network, members: Members, series: Series, stage: Stage) -> Members:
    """The members after one whole stage."""
    members, series = refined(network, members, series, stage.factor), series.coarser(stage.factor)
    problem = Shooting(network, series, windows_of(series, stage), Prior(network.groups))
    state = solve(problem, begin(problem, series, members), stage.epochs, _TOLERANCE, _SPAN)
    return end(problem, series, members, state)


def mean_square_errors(network: Network, members: Members, series: Series, rows: Tensor) -> Tensor:
    """Those (M, ny) of each member's free run on its `rows` (M, N); infinite after an overflow."""
    squares = (free_runs(network, members, series)[1] - series.y).square()
    counted = rows[..., None] & ~series.y.isnan()
    return (torch.where(counted, squares, 0.0).sum(1) / counted.sum(1).clamp_min(1)).nan_to_num(torch.inf, torch.inf)


def _side_by_side(parts: Sequence[Tensor], states: int) -> Tensor:
    """One matrix on (all members' states, u, 1) from each member's own on (its states, u, 1)."""
    own = torch.block_diag(*(part[:, :states] for part in parts))
    return torch.cat([own, torch.cat([part[:, states:] for part in parts])], 1)


def assembled(template: StateSpace, network: Network, members: Members, series: Series, span: int) -> StateSpace:
    """One model in which the members run side by side, and whose output is their mean.

    `span` is the coarsest time scale that they were fitted on, by which the model needs more rows to start.
    """
    return _model(template, network, members.weights, free_runs(network, members, series), series, span)


def each_alone(template: StateSpace, network: Network, members: Members, series: Series, span: int) -> list[StateSpace]:
    """A model for each member, which knows only the errors of the rows that it was trained on."""
    x, y = free_runs(network, members, series)
    own = (dataclasses.replace(series, y=series.y.where(rows[:, None], torch.nan)) for rows in series.trains)
    parts = zip(members.weights.split(1), zip(x.split(1), y.split(1), strict=True), own, strict=True)
    return [_model(template, network, *part, span) for part in parts]


def _model(
    template: StateSpace, network: Network, weights: Tensor, runs: tuple[Tensor, Tensor], series: Series, span: int
) -> StateSpace:
    (A, V, W), n, number = network.matrices(weights), network.states, len(weights)
    usual = max(min(_ROWS_FOR_EACH_STATE * (n + 1) * span, _MOST_STARTING_ROWS), 2 * n + 2)
    usual += max(template.dead_time, default=0)
    settings = {**template.settings, "states": number * n, "hidden": number * network.hidden}
    if template.settings["history"] == template.usual_history:
        settings["history"] = usual
    model = StateSpace(**settings, limits=template.limits).to(A.device).requires_grad_(False)
    readout = _side_by_side(A[:, n:].unbind(), n).unflatten(0, (number, -1)).mean(0)
    model.A.copy_(torch.cat([_side_by_side(A[:, :n].unbind(), n), readout]))
    model.V.copy_(torch.cat([torch.block_diag(*V[:, :n]), torch.cat(V[:, n:].unbind(), 1) / number]))
    model.W.copy_(_side_by_side(W.unbind(), n))
    for name in ("input_units", "output_units", "input_range", "output_range"):
        setattr(model, name, copy.deepcopy(getattr(template, name)))
    model.statistics = _statistics(model, *runs, series)
    return model


def _statistics(model: StateSpace, x: Tensor, y: Tensor, series: Series) -> Statistics:
    """Those of the members' free runs, in the coordinates of the model's whole state."""
    x, y = x.movedim(0, 1).flatten(1), y.mean(0)
    (mean, spread), u = model.output_units, model.input_units[0] + model.input_units[1] * series.u
    # The state at a row holds the hidden states and the waiting inputs of the rows after it.
    waiting = [u[:, i].roll(-1 - ahead) for i, delay in enumerate(model.dead_time) for ahead in range(delay)]
    states = torch.cat([x.roll(-1, 0), mean + spread * y, *(column[:, None] for column in waiting)], 1)[:-1]
    errors = (spread * (y - series.y))[:, None]
    known = errors.isfinite()
    return Statistics.of(states.nan_to_num(0, 0, 0), torch.where(known, errors, 0.0), known, spread.square())


def members_of(model: StateSpace, pieces: int) -> tuple[Network, Members]:
    """A model as one member, whose first states are still to be found."""
    network = Network(model.states, model.inputs, model.outputs, model.hidden, model.A.device)
    weights = network.flat(model.A[None], model.V[None], model.W[None]).detach()
    return network, Members(weights, 0 * weights, weights.new_zeros(1, pieces, model.states), 1)
