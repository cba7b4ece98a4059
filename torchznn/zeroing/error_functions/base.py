"""The interface of one state with its error function. A network is a few of these and a law."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.linalg import sandwich
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.laws.law import Drive, Moment

States = Mapping[str, Tensor]


class Modes(NamedTuple):
    """The map Y ↦ U (rates ⊙ (Uᵀ Y V)) Vᵀ with unitary U and V, where None stands for the identity."""

    left: Tensor | None
    rates: Tensor
    right: Tensor | None

    def scale(self, factors: Tensor, y: Tensor) -> Tensor:
        """Multiply each mode of `y` by its factor."""
        return sandwich(self.left, factors * sandwich(adjoint(self.left), y, self.right), adjoint(self.right))

    def shifted(self, shift: float, slope: Tensor, b: Tensor) -> Tensor:
        """x with shift·x + slope·map(x) = b."""
        return self.scale(1 / (shift + slope * self.rates), b)


class Gram(NamedTuple):
    """A self-adjoint, positive semidefinite map whose modes are not known."""

    apply: Callable[[Tensor], Tensor]

    def shifted(self, shift: float, slope: Tensor, b: Tensor) -> Tensor:
        """As `Modes.shifted`, roughly, by conjugate gradients."""

        def dot(x: Tensor, y: Tensor) -> Tensor:
            return (x.conj() * y).real.sum((-2, -1), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny ** 0.5)

        x, residual, direction = torch.zeros_like(b), b, b
        size = first = dot(b, b)
        for _ in range(200):
            image = shift * direction + slope * self.apply(direction)
            length = size / dot(direction, image)
            x, residual = x + length * direction, residual - length * image
            size, before = dot(residual, residual), size
            if ((size < 1e-5 * first) | (size == before)).all():
                break
            direction = residual + size / before * direction
        return x


def adjoint(matrix: Tensor | None) -> Any:
    return None if matrix is None else matrix.mH


class ErrorFunction:
    """A state and the error that steers it. Both are held as matrices, vectors as columns.

    An error function may depend on the states of earlier ones. Methods that take `Coefficients` work on many
    times at once.
    """

    name, error_name = "Y", "E"
    #: Whether the state follows the law exactly, so that a zero error stays zero.
    zeroing = True
    #: Whether the norm of the error is the problem's residual.
    is_residual = False
    #: Whether `recover` inverts matrices that depend on other states.
    nested = False
    #: A lower bound, over γ, on the rate at which the linear law forgets the start; 0 if none is known.
    slowest_rate = 0.0

    def __init__(self, shape: tuple[int, ...], error_shape: tuple[int, ...] | None = None) -> None:
        self.shape = shape
        self.error_shape = shape if error_shape is None else error_shape

    def felt(self, moment: Moment) -> Moment:
        """The moment as this error feels it: noise disturbs the main error alone."""
        return moment if self.name == "Y" else moment._replace(noise=None)

    def start(self, c: Coefficients) -> Tensor | None:
        """The default start, unless the problem gives it."""
        return None

    def check(self, c: Coefficients, states: States) -> None:
        """Refuse a start at which this error function cannot work."""

    def watch(self, c: Coefficients) -> None:
        """Factorise the matrices whose rank must not change."""

    def error(self, c: Coefficients, states: States) -> Tensor:
        raise TypeError(f"{type(self).__name__} must define error.")

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        """Everything in `rate` that depends on time alone, each (T, ...)."""
        raise TypeError(f"{type(self).__name__} must define prepare.")

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        """The state's derivative, given one time of `prepare` and the derivatives of earlier states."""
        raise TypeError(f"{type(self).__name__} must define rate.")

    def invertible(self, c: Coefficients, states: States) -> bool:
        """Whether the error fixes the state, so that each entry of it follows the law on its own."""
        return False

    #: (c, earlier states, E) ↦ the state whose error is E, where the error is affine. None stands for E = 0.
    recover: Callable[[Coefficients, States, Tensor | None], Tensor] | None = None

    #: (c, y) ↦ E and its Jacobian over real numbers, where the error is not affine.
    jacobian: Callable[[Coefficients, Tensor], tuple[Tensor, Tensor]] | None = None
    #: Whether several states may have the same error.
    branches = False

    def modes(self, frame: Any) -> Modes | Gram | None:
        """The stiff part of the rate's Jacobian under the linear law, divided by −γ, if it has this form."""
        return None


def require_full_rank(c: Coefficients, name: str, user: str, advice: str) -> None:
    if name in c.values and not (factor := c.factor(name)).full:
        rows, columns = c[name].shape[-2:]
        raise InputError(
            f"{user} needs {name} to have full rank, but {name} ({rows} x {columns}) is singular, with rank "
            f"{int(factor.rank.min())} at t = {c.t[0]:.6g}. {advice}"
        )
