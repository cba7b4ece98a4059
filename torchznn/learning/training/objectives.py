"""Mean squared errors over windows of data, with their Gauss-Newton terms, summed in pieces of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from torchznn.learning.data.windows import Batch, Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.regressors import MLP
from torchznn.learning.models.stepper import windows
from torchznn.learning.training.optimizers import gram
from torchznn.learning.training.sensitivities import block_steps, carry

#: Sums a tensor over the processes that share a fit.
Reduce = Callable[[Tensor], Tensor]
#: dy/dt of a known plant, from y (N, ny) and u (N, nu).
Field = Callable[[Tensor, Tensor], Tensor]

_BATCH_ROWS, _KEPT_ROWS = 2**14, 2**16
# The entries of a Jacobian that exist at one time. Larger pieces leave the cache, and the allocator maps them afresh.
_TILE_ENTRIES, _LEAST_TILE_ROWS = 2**18, 256


def alone(value: Tensor) -> Tensor:
    return value


class Objective:
    """The mean of (weight·error)² over the windows at `starts`, as a function of the model's weights."""

    def __init__(
        self, model: NeuralIntegrator, records: Windows, starts: Tensor, length: int, reduce: Reduce = alone
    ) -> None:
        self.model, self.records, self.length, self.reduce = model, records, length, reduce
        self.weight = torch.ones_like(model.scale)
        self.weights = model.network.weights()
        self.width, self.size = len(self.weight), sum(weight.numel() for weight in self.weights)
        self._chunks = starts.split(max(1, _BATCH_ROWS // length)) if len(starts) else ()
        self._kept = [self.cut(chunk) for chunk in self._chunks] if len(starts) * length <= _KEPT_ROWS else None
        self._squares: tuple[Tensor, Tensor] | None = None
        #: The number of errors in each column, over all processes.
        self.rows = float(reduce(sum((batch.mask.sum() for batch in self.batches()), self.weight.new_zeros(()))))

    def cut(self, starts: Tensor) -> Batch:
        return self.records.batch(self.model, starts, self.length)

    def batches(self) -> Iterator[Batch]:
        return map(self.cut, self._chunks) if self._kept is None else iter(self._kept)

    def errors(self, batch: Batch) -> Tensor:
        """Predicted less measured, (B, steps, width), and 0 where nothing was measured."""
        raise NotImplementedError

    def terms(self, batch: Batch, errors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts that add up to JᵀJ and Jᵀr, for the weighted errors r."""
        raise NotImplementedError

    def squares(self) -> Tensor:
        """The mean squared error of each column, unweighted; infinite after an overflow."""
        weights = parameters_to_vector(self.weights)
        if self._squares is None or not torch.equal(self._squares[0], weights):
            squares = (self.errors(batch).square().sum((0, 1)) for batch in self.batches())
            total = self.reduce(sum(squares, torch.zeros_like(self.weight)))
            self._squares = weights, (total / self.rows).nan_to_num(torch.inf, torch.inf)
        return self._squares[1]

    def loss(self) -> float:
        return float((self.squares() * self.weight.square()).mean())

    def backward(self) -> None:
        """Set each weight's `grad` to the loss's gradient, by autograd."""
        total = self.weight.new_zeros(self.size)
        for batch in self.batches():
            with torch.enable_grad():
                loss = (self.errors(batch) * self.weight).square().sum() / (self.rows * self.width)
                total += parameters_to_vector(torch.autograd.grad(loss, self.weights, materialize_grads=True))
        parts = self.reduce(total).nan_to_num(0, 0, 0).split([weight.numel() for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.grad = part.view_as(weight)

    def normal(self, spectrum: bool = False) -> tuple[float, Tensor, Tensor, Tensor]:
        """The loss, the means JᵀJ and Jᵀr and, if asked for, the errors' power spectrum along the windows."""
        sizes = [1, self.size**2, self.size, self.length + 1]
        sums = self.weight.new_zeros(sum(sizes))
        loss, curvature, gradient, power = sums.split(sizes)
        for batch in self.batches():
            errors = self.errors(batch) * self.weight
            loss += errors.square().sum()
            for product, pulled in self.terms(batch, errors):
                curvature += product.flatten()
                gradient += pulled
            if spectrum and errors.shape[1] > 1:
                power += torch.view_as_real(torch.fft.rfft(errors, 2 * self.length, 1)).square().sum((0, 2, 3))
        loss, curvature, gradient, power = self.reduce(sums).div_(self.rows * self.width).split(sizes)
        return float(loss), curvature.view(self.size, self.size), gradient, power


def _tile_rows(entries: int) -> int:
    return max(_TILE_ENTRIES // entries, _LEAST_TILE_ROWS)


def _products(jacobian: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    flat = jacobian.reshape(errors.numel(), -1)
    return gram(flat), flat.T @ errors.flatten()


class Direct(Objective):
    """The network against its targets, apart from the stepping rule. Rows that end on a limit are left out."""

    def __init__(self, model: NeuralIntegrator, *data: Any, field: Field | None = None) -> None:
        self.field = field
        super().__init__(model, *data)

    def examples(self, starts: Tensor) -> Batch:
        """Windows of outputs and of inputs, and the network's targets (B, 1, width)."""
        model = self.model
        past, u, following, mask = super().cut(starts)
        y, targets = model.examples(past, following)
        if self.field is not None:
            y, targets = past[:, -1:], self.field(past[:, -1], u[:, -1])
        if model.limits is not None:
            mask = mask * ((following > model.limits[0]) & (following < model.limits[1])).all(2, keepdim=True)
        kept = mask.flatten(1).all(1)
        return Batch(y[kept], u[kept], targets[kept, None], mask[kept, :1])

    def cut(self, starts: Tensor) -> Batch:
        """As `examples`, with the features in the place of the outputs."""
        examples = self.examples(starts)
        return examples._replace(past=self.model.features(examples.past, examples.u))

    def errors(self, batch: Batch) -> Tensor:
        return torch.addcmul(self.model.offset, self.model.scale, self.model.network(batch.past))[:, None] - batch.y

    def terms(self, batch: Batch, errors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        network, gain = self.model.network, (self.weight * self.model.scale)[:, None]
        if not len(errors):
            return
        if not (isinstance(network, MLP) and network.shallow):
            rows = _tile_rows(self.size * self.width)
            for x, r in zip(batch.past.split(rows), errors.split(rows), strict=True):
                yield _products(network.jacobians(x, True)[2].mul_(gain), r)
            return
        # Each column of the Jacobian is one direction times one basis function, so the outputs add no rows.
        directions, columns = network.layout()
        width = int(columns[-1]) + 1
        product, pulled, rows = errors.new_zeros(width, width), errors.new_zeros(self.width, width), _tile_rows(width)
        for x, r in zip(batch.past.split(rows), errors[:, 0].split(rows), strict=True):
            basis = network.factors(x)
            product += gram(basis)
            pulled.addmm_(r.T, basis)
        directions = directions * gain
        if self.width > 1:
            product = product.index_select(1, columns).index_select(0, columns)
        yield product.mul_(directions.T @ directions), (pulled[:, columns] * directions).sum(0)


class Indirect(Objective):
    """The model's free run over each window against the measured outputs."""

    _last: tuple[Batch, Tensor, Tensor] | None = None

    def _rollout(self, batch: Batch) -> Tensor:
        if torch.is_grad_enabled():
            return self.model.rollout(batch.past, batch.u)
        # The trial that a step accepts is the run that the next step linearises.
        weights = parameters_to_vector(self.weights)
        if self._last is None or self._last[0] is not batch or not torch.equal(self._last[1], weights):
            self._last = batch, weights, self.model.rollout(batch.past, batch.u)
        return self._last[2]

    def errors(self, batch: Batch) -> Tensor:
        return torch.where(batch.mask > 0, self._rollout(batch) - batch.y, 0.0)

    def terms(self, batch: Batch, errors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        model = self.model
        y = windows(torch.cat([batch.past, self._rollout(batch)[:, :-1]], 1), model.output_lags)
        parts = y, windows(batch.u, model.input_lags), batch.mask > 0, errors
        rows, span = _tile_rows(self.size * self.width), min(block_steps(model.output_lags, self.width), self.length)
        number = min(len(errors), max(rows // span, 1))
        steps = span * max(rows // (number * span), 1)
        for group in zip(*(x.split(number) for x in parts), strict=True):
            before = None
            for *tile, r in zip(*(x.split(steps, 1) for x in group), strict=True):
                feedback, jacobian = (
                    x.unflatten(0, r.shape[:2]) for x in self._slopes(*(x.flatten(0, 1) for x in tile))
                )
                jacobian, before = carry(feedback, jacobian, before)
                yield _products(jacobian, r)

    def _slopes(self, y: Tensor, u: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives of each weighted output by the weighted outputs before it, and by the weights."""
        model, weight = self.model, self.weight[:, None]
        value, by_windows, by_weights = model.jacobians(y, u, True)
        feedback = by_windows[..., : y[0].numel()] * (weight / self.weight.repeat(model.output_lags))
        by_weights.mul_(weight)
        # A clamped output and a missing row depend on nothing.
        if model.limits is not None:
            live = live & (value > model.limits[0]) & (value < model.limits[1])
        if not live.all():
            dead = (~live.expand_as(value)).nonzero(as_tuple=True)
            feedback[dead], by_weights[dead] = 0.0, 0.0
        return feedback, by_weights
