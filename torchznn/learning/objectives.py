"""Mean squared errors over windows of data, with their Gauss-Newton terms, summed in chunks of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchznn.learning.integrator import NeuralIntegrator, windows
from torchznn.learning.networks import MLP
from torchznn.learning.optimizers import gram
from torchznn.learning.records import Batch, Records

#: Sums a tensor over the processes that share a fit.
Reduce = Callable[[Tensor], Tensor]
#: dy/dt of a known plant, from y (N, ny) and u (N, nu).
Field = Callable[[Tensor, Tensor], Tensor]

_CHUNK_ENTRIES = 2**21
# Rows of the triangular systems that carry the sensitivities: fewer mean more calls, and more mean more arithmetic.
_BLOCK = 16


def alone(value: Tensor) -> Tensor:
    return value


class Objective:
    """The mean of (weight·error)² over the windows at `starts`, as a function of the model's weights."""

    def __init__(
        self, model: NeuralIntegrator, records: Records, starts: Tensor, length: int, reduce: Reduce = alone
    ) -> None:
        self.model, self.records, self.length, self.reduce = model, records, length, reduce
        self.weight = torch.ones_like(model.scale[: self.width])
        self.size = sum(weight.numel() for weight in model.network.weights())
        self.starts = starts
        self._chunks = starts.split(max(1, _CHUNK_ENTRIES // self._entries())) if len(starts) else ()
        self._kept = [self.cut(chunk) for chunk in self._chunks] if len(starts) * length <= 2**16 else None
        #: The number of errors in each column, over all processes.
        self.rows = float(reduce(sum((batch.mask.sum() for batch in self.batches()), self.weight.new_zeros(()))))

    @property
    def width(self) -> int:
        return self.model.outputs

    def _entries(self) -> int:
        return self.length * self.width * self.size

    def cut(self, starts: Tensor) -> Batch:
        return self.records.batch(self.model, starts, self.length)

    def batches(self) -> Iterator[Batch]:
        return map(self.cut, self._chunks) if self._kept is None else iter(self._kept)

    def errors(self, batch: Batch) -> Tensor:
        """Predicted less measured, (B, steps, width), and 0 where nothing was measured."""
        raise NotImplementedError

    def terms(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted errors r, JᵀJ and Jᵀr."""
        raise NotImplementedError

    def squares(self) -> Tensor:
        """The mean squared error of each column, unweighted; infinite after an overflow."""
        total = sum((self.errors(batch).square().sum((0, 1)) for batch in self.batches()), 0 * self.weight)
        return (self.reduce(total) / self.rows).nan_to_num(torch.inf, torch.inf)

    def loss(self) -> float:
        return float((self.squares() * self.weight.square()).mean())

    def normal(self, spectrum: bool = False) -> tuple[float, Tensor, Tensor, Tensor]:
        """The loss, the means JᵀJ and Jᵀr and, if asked for, the errors' power spectrum along the windows."""
        sizes = [1, self.size**2, self.size, self.length + 1]
        sums = self.weight.new_zeros(sum(sizes))
        loss, curvature, gradient, power = sums.split(sizes)
        for batch in self.batches():
            errors, product, pulled = self.terms(batch)
            loss += errors.square().sum()
            curvature += product.flatten()
            gradient += pulled
            if spectrum and errors.shape[1] > 1:
                power += torch.fft.rfft(errors, 2 * self.length, 1).abs().square().sum((0, 2))
        loss, curvature, gradient, power = (self.reduce(sums) / (self.rows * self.width)).split(sizes)
        return float(loss), curvature.view(self.size, self.size), gradient, power


def _products(errors: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    flat = jacobian.reshape(errors.numel(), -1)
    return errors, gram(flat), errors.flatten() @ flat


class Direct(Objective):
    """The network against its targets, apart from the stepping rule. Rows that end on a limit are left out."""

    def __init__(self, model: NeuralIntegrator, *data: Any, field: Field | None = None) -> None:
        self.field = field
        super().__init__(model, *data)

    @property
    def width(self) -> int:
        return self.model.outputs * self.model.ahead

    def _entries(self) -> int:
        return self.size // self.width if self.model.shallow else self.size * self.width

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

    def terms(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        network, gain = self.model.network, (self.weight * self.model.scale)[:, None]
        errors = self.errors(batch) * self.weight
        if not (isinstance(network, MLP) and network.shallow):
            return _products(errors, network.jacobians(batch.past, True)[2].mul_(gain))
        # Each column of the Jacobian is one direction times one basis function, so the outputs add no rows.
        basis, (directions, columns) = network.factors(batch.past), network.layout()
        directions = directions * gain
        product = gram(basis)
        if self.width > 1:
            product = product.index_select(0, columns).index_select(1, columns)
        pulled = (errors[:, 0].T @ basis)[:, columns] * directions
        return errors, product.mul_(directions.T @ directions), pulled.sum(0)


class Indirect(Objective):
    """The model's free run over each window against the measured outputs."""

    _last: tuple[Batch, Tensor, Tensor] | None = None

    def _rollout(self, batch: Batch) -> Tensor:
        if torch.is_grad_enabled():
            return self.model.rollout(batch.past, batch.u)
        # The trial that a step accepts is the run that the next step linearises.
        weights = torch.nn.utils.parameters_to_vector(self.model.network.weights())
        if self._last is None or self._last[0] is not batch or not torch.equal(self._last[1], weights):
            self._last = batch, weights, self.model.rollout(batch.past, batch.u)
        return self._last[2]

    def errors(self, batch: Batch) -> Tensor:
        return torch.where(batch.mask > 0, self._rollout(batch) - batch.y, 0.0)

    def terms(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        model, rows = self.model, batch.y.shape[:2]
        y = windows(torch.cat([batch.past, self._rollout(batch)[:, :-1]], 1), model.output_lags).flatten(0, 1)
        value, by_windows, by_weights = model.jacobians(y, windows(batch.u, model.input_lags).flatten(0, 1), True)
        # A clamped output and a missing row depend on nothing.
        live = batch.mask.flatten(0, 1) > 0
        if model.limits is not None:
            live = live & (value > model.limits[0]) & (value < model.limits[1])
        feedback = by_windows[..., : y[0].numel()] * self.weight[:, None] / self.weight.repeat(model.output_lags)
        by_weights = by_weights.mul_(self.weight[:, None]).contiguous()
        if not live.all():
            dead = ~live.expand_as(value)
            feedback[dead], by_weights[dead] = 0.0, 0.0
        jacobian = carry(feedback.unflatten(0, rows), by_weights.unflatten(0, rows))
        return _products(self.errors(batch) * self.weight, jacobian)


def carry(feedback: Tensor, direct: Tensor) -> Tensor:
    """Solve S[k] = feedback[k]·(S[k−L], …, S[k−1]) + direct[k], from S = 0, in the place of `direct`.

    The shapes are (B, steps, ny, L·ny) and (B, steps, ny, P). The recursion is a banded triangular system. Its
    diagonal blocks are inverted all at once, which leaves one product for each block of steps.
    """
    batch, steps, outputs, width = feedback.shape
    if steps == 1:
        return direct
    span = min(steps, max(_BLOCK // outputs, 4))
    size, blocks = span * outputs, -(-steps // span)
    band = feedback.new_zeros(batch, blocks, size, width + size)
    strides = (*band.stride()[:2], outputs * (width + size + 1), width + size, 1)
    padded = torch.nn.functional.pad(feedback, (0, 0, 0, 0, 0, blocks * span - steps))
    band.as_strided((batch, blocks, span, outputs, width), strides).copy_(padded.unflatten(1, (blocks, span)))
    lower = -band[..., width:]
    band[..., width:] = torch.eye(size, dtype=band.dtype, device=band.device)
    transfer = torch.linalg.solve_triangular(lower, band, upper=False, unitriangular=True)
    flat = direct.view(batch, steps * outputs, -1)
    for start, block in zip(range(0, steps * outputs, size), transfer.unbind(1), strict=True):
        stop, back = min(start + size, steps * outputs), min(start, width)
        flat[:, start:stop] = (
            block[:, : stop - start, width - back : width + stop - start] @ flat[:, start - back : stop]
        )
    return direct
