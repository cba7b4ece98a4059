"""The shapes in which users write a network's values, and the full shapes in which it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from torchznn.clifford.algebra import Clifford
from torchznn.core.errors import InputError

MAX_STATES = 8192


@dataclass(frozen=True)
class Layout:
    """N neurons of an algebra. A state is (N, dim) and a weight (N, N, dim); real ones may leave out the last 1.

    Attributes:
        flat: whether users' functions get states (N,), as they do if the weights are written (N, N).
    """

    algebra: Clifford
    neurons: int
    flat: bool

    @property
    def number(self) -> tuple[int, int]:
        return self.neurons, self.algebra.dim

    @property
    def size(self) -> int:
        """How many real numbers a state has."""
        return self.neurons * self.algebra.dim

    @property
    def written(self) -> tuple[int, ...]:
        """The shape of one state in users' functions."""
        return (self.neurons,) if self.flat else self.number

    def is_flat(self, shape: Sequence[int], axes: int = 1) -> bool:
        """Whether a state (one axis of neurons) or a weight (two) is written without the axis of coefficients."""
        return self.algebra.dim == 1 and tuple(shape[-axes - 1 :]) != (*[self.neurons] * axes, 1)

    def shape_like(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one state, written as those of this `shape` are."""
        return (self.neurons,) if self.is_flat(shape) else self.number

    def batch(self, name: str, shape: Sequence[int], axes: int = 1) -> tuple[int, ...]:
        """The batch dimensions of a state or a weight, whose shape is checked."""
        if 0 in shape:
            raise InputError(f"{name} is empty; it has shape {tuple(shape)}.")
        if not shape and self.size == 1:
            return ()
        wanted = (self.neurons,) * axes + (() if self.is_flat(shape, axes) else (self.algebra.dim,))
        if tuple(shape[-len(wanted) :]) != wanted:
            raise InputError(
                f"{name} has shape {tuple(shape)}, but {self.neurons} neuron(s) of {self.algebra}, whose numbers have "
                f"{self.algebra.dim} coefficient(s), need {wanted}."
            )
        return tuple(shape[: -len(wanted)])

    def full(self, name: str, values: Tensor, axes: int = 1, leading: int = 0) -> Tensor:
        """A state or a weight with its axis of coefficients. Its first `leading` dimensions are not the user's."""
        batch = self.batch(name, values.shape[leading:], axes)
        return values.reshape(*values.shape[:leading], *batch, *[self.neurons] * axes, self.algebra.dim)

    def is_matrix(self, shape: Sequence[int]) -> bool:
        return self.neurons > 1 and tuple(shape[-2:]) == (self.neurons, self.neurons)

    def rate_batch(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        """The batch dimensions of a real number for each neuron: one for all, (*batch, N), or a diagonal matrix."""
        if 0 in shape or (shape and shape[-1] not in (1, self.neurons)):
            raise InputError(
                f"{name} must be a number, or one for each of the {self.neurons} neurons; got shape {tuple(shape)}. "
                "A batch of numbers has shape (*batch, 1)."
            )
        return tuple(shape[: -2 if self.is_matrix(shape) else -1])

    def refuse_column(self, name: str, shape: Sequence[int]) -> None:
        """A column of N numbers looks like one for each neuron, but would be read as a batch."""
        if self.neurons > 1 and tuple(shape) == (self.neurons, 1):
            raise InputError(
                f"{name} is a column {tuple(shape)}. For one number for each neuron, give ({self.neurons},). A batch "
                f"of {self.neurons} numbers has shape ({self.neurons}, 1, 1)."
            )

    def rates(self, name: str, values: Tensor, leading: int = 0) -> Tensor:
        """Such numbers as (*batch, N), behind the first `leading` dimensions."""
        shape, N = values.shape[leading:], self.neurons
        batch = self.rate_batch(name, shape)
        if not self.is_matrix(shape):
            values = values.reshape(*values.shape[:leading], *batch, -1)
            return values.expand(*values.shape[:-1], N)
        if values.triu(1).any() or values.tril(-1).any():
            raise InputError(
                f"{name} is a {N} x {N} matrix that is not diagonal, but each neuron has one rate of its own. "
                f"Couplings between neurons belong in A. A batch of {N} sets of rates has shape ({N}, 1, {N})."
            )
        return values.diagonal(dim1=-2, dim2=-1)

    def each_coefficient(self, rates: Tensor) -> Tensor:
        """Numbers (..., N), repeated for each neuron's coefficients: (..., N·dim)."""
        return rates if self.algebra.dim == 1 else rates.repeat_interleave(self.algebra.dim, -1)


def layout_of(algebra: Clifford, shapes: Mapping[str, tuple[int, ...]]) -> Layout:
    """The layout that the `shapes` of C, A, B, G and E imply. The first to give more than one neuron decides."""
    rates, E = shapes.get("C", ()), shapes.get("E", ())
    weights = [shapes[name] for name in "ABG" if name in shapes]
    sizes = [*rates[-1:], *(shape[-2] for shape in weights if len(shape) > 1)]
    if E and not weights:
        sizes.append(E[-1] if algebra.dim == 1 and (E[-1] != 1 or len(E) == 1) else E[-2:][0])
    N = next((size for size in sizes if size != 1), 1)
    if not 0 < N * algebra.dim <= MAX_STATES:
        raise InputError(
            f"{N:,} neurons of {algebra} are {N * algebra.dim:,} real states; a network has from 1 to the limit of "
            f"{MAX_STATES:,}."
        )
    if N > 1 and rates in ((N, 1), (N, N, algebra.dim)):
        raise InputError(
            f"C has shape {rates}, like a {'state' if len(rates) == 2 else 'weight'}, but it holds one real rate for "
            f"each neuron: give ({N},). A batch of {N} numbers has shape ({N}, 1, 1)."
        )
    columns = Layout(algebra, N, flat=False)
    return Layout(algebra, N, algebra.dim == 1 and all(columns.is_flat(shape, 2) for shape in weights))


def aligned(values: Tensor, batch_dims: int, own_dims: int = 1) -> Tensor:
    """Values (T, *some batch, ...) with `own_dims` last dimensions, as (T, 1, *batch, ...): like states of a run."""
    return values[(slice(None), *[None] * (batch_dims + own_dims + 2 - values.ndim))]
