"""A problem's matrices at some times, with the factorisations that have been made of them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchznn.core.linalg import Factor

#: The rank of a matrix that is meant to have a full one, whatever its shape.
FULL: Any = object()


@dataclass
class Coefficients:
    """Matrices (T, *batch, r, c) by name; T is 1 for a constant one, and one that is left out is None.

    Attributes:
        t: the times, (T,).
        values: the matrices.
        rates: their time derivatives, if they were asked for.
        ranks: the ranks at the start of the run, which must not change.
        eps: the relative error of each matrix that is less exact than its dtype.
        raw: the signals' own values.
        factors: every factorisation made so far. Their volumes tell whether a matrix turns singular.
        products: whatever else an error function has formed from the matrices, and will need again.
    """

    t: Tensor
    values: dict[str, Tensor]
    rates: dict[str, Tensor] = field(default_factory=dict)
    ranks: dict[str, Any] = field(default_factory=dict)
    eps: dict[str, float] = field(default_factory=dict)
    raw: dict[str, Tensor] = field(default_factory=dict)
    factors: dict[str, Any] = field(default_factory=dict)
    products: dict[str, Any] = field(default_factory=dict)

    #: For a matrix, the name of the right-hand side of its equations.
    right_sides: dict[str, str] = field(default_factory=dict)
    #: Factorisations from before `unwatched`, which need not be made again.
    spare: dict[str, Any] = field(default_factory=dict)

    def unwatched(self) -> "Coefficients":
        """The same, but with `factors` holding only what is asked for from now on."""
        return dataclasses.replace(self, factors={}, spare=self.spare | self.factors)

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def factor(self, name: str, matrix: Tensor | None = None, rank: Any = None) -> Factor:
        """The factorisation of a coefficient, or of another `matrix` under a name that messages can use."""
        if name in self.spare:
            self.factors[name] = self.spare[name]
        if name not in self.factors:
            rank = self.ranks.get(name) if rank is None else rank
            matrix = self.values[name] if matrix is None else matrix
            rank = min(matrix.shape[-2:]) if rank is FULL else rank
            target = self[self.right_sides[name]] if name in self.right_sides else None
            self.factors[name] = Factor(matrix, rank, self.eps.get(name, 0.0), target)
        return self.factors[name]

    def head(self) -> "Coefficients":
        """The values at the first time alone."""
        values = {name: value[:1] for name, value in self.values.items()}
        return Coefficients(self.t[:1], values, {}, self.ranks, self.eps, right_sides=self.right_sides)

    def pinv(self, name: str) -> Any:
        return self.factor(name).pinv if name in self.values else None
