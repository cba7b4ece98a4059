"""A Y C = B, and the problems that are special cases of it."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike
from torchznn.core.linalg import blocks, frobenius, identity, sandwich
from torchznn.core.ode.collocation.affine import Term
from torchznn.core.signals.base import Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import choice, positive
from torchznn.zeroing.error_functions.base import ErrorFunction, Modes, adjoint, one_sided, require_full_rank
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.error_functions.pseudoinverse import ZeroingInverse, gram_modes, inverse_error
from torchznn.zeroing.error_functions.weighted import Normal, PlainIfRegular, mismatch
from torchznn.zeroing.problems.base import Problem, size_of
from torchznn.zeroing.reading import read_coefficients


class MatrixEquation(Problem):
    """A(t) Y C(t) = B(t), in the least-squares sense. Its solution is A†BC†, its residual ‖Aᵀ(AYC − B)Cᵀ‖.

    Args:
        A: a signal, (*batch, m, n).
        B: (*batch, m, h); or a vector (m,) when C is left out, and then Y is a vector too.
        C: (*batch, k, h), or None for the identity. Y is (n, k).

    >>> problem = tz.MatrixEquation(A=[["2 + cos(t)", 0], [0, 1]], B=["3", "t"])
    >>> problem.solution(0.0)
    tensor([1., 0.], dtype=torch.float64)
    """

    A: Signal
    B: Signal
    inverted = ("A", "C")
    right_sides = (("A", "B"),)
    linear = has_modes = True

    def __init__(self, A: Any, B: Any, C: Any = None) -> None:
        B = as_signal(B, "B")
        vector = len(B.shape) == 1 and C is None
        super().__init__(["B"] if vector else [], A=as_signal(A, "A"), B=B, C=C)
        m, n = self.A.shape[-2:]
        rows, h = self._layouts["B"][1]
        if rows != m:
            hint = " Give a batch of vectors as columns, (*batch, m, 1)." if h == m and len(self.A.shape) > 2 else ""
            raise InputError(f"A is {size_of(self.A)} and B is {size_of(B)}: they need the same number of rows.{hint}")
        k, columns = (h, h) if C is None else self.signals["C"].shape[-2:]
        if columns != h:
            raise InputError(f"C is {k} x {columns} and B is {size_of(B)}: they need the same number of columns.")
        self.shape = (n,) if vector else (n, k)
        self.residual_is_gradient = type(self).mismatch is MatrixEquation.mismatch
        #: The sizes (m, n, k, h).
        self.sizes = (m, n, k, h)

    @staticmethod
    def read(path: PathLike) -> "MatrixEquation":
        """The problem in a YAML file of formulas, or in an .npz or .mat file of the samples t, A, B and C.

        >>> _ = open("mine.yaml", "w").write('A: [["2 + sin(t)"]]\\nB: [[1]]')
        >>> tz.MatrixEquation.read("mine.yaml").solution(0.0).item()
        0.5
        """
        return MatrixEquation(**read_coefficients(path))

    @property
    def square(self) -> bool:
        m, n, k, h = self.sizes
        return m == n and k == h

    def error_function(self) -> ErrorFunction:
        return PlainIfRegular(self.shape) if self.square else self.normal_error()

    def normal_error(self) -> ErrorFunction:
        return Normal(self.shape, is_residual=self.residual_is_gradient)

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        return self.pull_back(c, y, self.equations(c, y))

    @property
    def equation_shape(self) -> tuple[int, ...]:
        rows, _, _, columns = self.sizes
        return (rows, columns)[: len(self.shape)]

    def equations(self, c: Coefficients, y: Tensor) -> Tensor:
        return mismatch(c["A"], y, c["C"], c["B"])

    def pull_back(self, c: Coefficients, y: Tensor, weights: Tensor) -> Tensor:
        return sandwich(c["A"].mH, weights, adjoint(c["C"]))

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        return self.gradient(c, y)

    def gradient_terms(self, c: Coefficients) -> list[Term]:
        return [Term(c["A"].mH @ c["A"], None if c["C"] is None else c["C"] @ c["C"].mH)]

    def modes(self, c: Coefficients) -> Modes:
        left = gram_modes(c["A"], right=False)
        if c["C"] is None:
            return left
        right = gram_modes(c["C"], right=True)
        return Modes(left.left, left.rates * right.rates, right.right)

    def scale(self, c: Coefficients) -> Tensor:
        return frobenius(c["B"]) / frobenius(c["A"]) / (1 if c["C"] is None else frobenius(c["C"]))

    def direct(self, c: Coefficients) -> Tensor:
        return sandwich(c.pinv("A"), c["B"], c.pinv("C"))

    def start(self, c: Coefficients, like: Tensor) -> Tensor:
        ones = torch.eye(*c["B"].shape[-2:], dtype=like.dtype, device=like.device)
        return sandwich(c["A"].mH, ones, adjoint(c["C"]))


class Inverse(MatrixEquation):
    """A(t) X = I for a square, invertible signal `A` (*batch, n, n). Its residual is ‖AX − I‖.

    >>> sol = tz.solve(tz.ZNN(tz.Inverse([["2 + sin(t)"]])), None, [0.0, math.pi])
    >>> round(sol.y[-1].item(), 9)
    0.5
    """

    needs_full_rank = ("A",)

    def __init__(self, A: Any) -> None:
        A = as_signal(A, "A")
        if len(A.shape) < 2 or A.shape[-1] != A.shape[-2]:
            raise InputError(f"Inverse needs a square A; it is {size_of(A)}. Use Pseudoinverse.")
        super().__init__(A, torch.eye(A.shape[-1], dtype=torch.int64, device=A.device))

    def check(self, c: Coefficients) -> None:
        require_full_rank(c, "A", "Inverse", "Use Pseudoinverse.")

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        return c["A"] @ y - c["B"]


class DampedLeastSquares(MatrixEquation):
    """Minimise ‖A(t)Y − B(t)‖² + ε‖Y‖². Its error is (AᵀA + εI)Y − AᵀB, so A may change rank.

    Args:
        A: a signal, (*batch, m, n).
        B: (*batch, m, k), or a vector (m,).
        damping: ε, a positive number.

    >>> problem = tz.DampedLeastSquares([["t - 1"]], [[1.0]], damping=0.01)
    >>> abs(round(tz.solve(tz.ZNN(problem, gain=50.0), None, [0.0, 1.0]).y[-1].item(), 9))
    0.0
    """

    def __init__(self, A: Any, B: Any, damping: float = 1e-4) -> None:
        super().__init__(A, B)
        self.damping = positive(damping, "damping")
        m, n, k, h = self.sizes
        self.sizes = (m + n, n, k, h)

    def assemble(self, parts: dict[str, Tensor], one: int) -> dict[str, Tensor]:
        # It is the least-squares problem of A stacked on √ε·I.
        A, B = parts["A"], parts["B"]
        padding = one * self.damping**0.5 * identity(A.shape[-1], A)
        return {"A": blocks([[A], [padding]]), "B": blocks([[B], [B.new_zeros(A.shape[-1], B.shape[-1])]])}

    def start(self, c: Coefficients, like: Tensor) -> Tensor:
        return Problem.start(self, c, like)


class Pseudoinverse(Problem):
    """X = A(t)†, for any shape and any constant rank. The default start is Aᵀ.

    The residual is the norm of the error, together with that of X's part in the null space if A has one.

    Args:
        A: a signal, (*batch, m, n). X is (n, m).
        side: "left" for the error AᵀAX − Aᵀ, or "right" for XAAᵀ − Aᵀ. A wide A takes the right one, and any other
            the left one by default.

    >>> problem = tz.Pseudoinverse([["cos(t)", "sin(t)"]])
    >>> tz.solve(tz.ZNN(problem), None, [0.0, math.pi]).y[-1].round().abs().tolist()
    [[1.0], [0.0]]
    """

    A: Signal
    inverted = ("A",)
    linear = has_modes = True

    def __init__(self, A: Any, side: str | None = None) -> None:
        super().__init__(A=as_signal(A, "A"))
        m, n = self.A.shape[-2:]
        self.shape = (n, m)
        self.right = m < n if side is None else choice(side, "side", ("left", "right")) == "right"
        if m != n and self.right != (m < n):
            raise InputError(f"A is {m} x {n}, so it has no {side} inverse. Leave side out.")

    def error_function(self) -> ErrorFunction:
        return ZeroingInverse(self.shape, self.right)

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        return inverse_error(c["A"], y, self.right)

    @property
    def equation_shape(self) -> tuple[int, ...]:
        return (self.shape[0 if self.right else 1],) * 2

    def equations(self, c: Coefficients, y: Tensor) -> Tensor:
        product = y @ c["A"] if self.right else c["A"] @ y
        return product - identity(product.shape[-1], product)

    def pull_back(self, c: Coefficients, y: Tensor, weights: Tensor) -> Tensor:
        return weights @ c["A"].mH if self.right else c["A"].mH @ weights

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        error, factor = self.gradient(c, y), c.factor("A")
        if factor.full:
            return error
        inside = y @ c["A"] @ factor.pinv if self.right else factor.pinv @ (c["A"] @ y)
        return blocks([[error, y - inside]])

    def gradient_terms(self, c: Coefficients) -> list[Term]:
        A = c["A"]
        return [one_sided(A @ A.mH if self.right else A.mH @ A, self.right)]

    def modes(self, c: Coefficients) -> Modes:
        return gram_modes(c["A"], self.right)

    def scale(self, c: Coefficients) -> Tensor:
        return 1 / frobenius(c["A"])

    def direct(self, c: Coefficients) -> Tensor:
        return c.pinv("A")

    def start(self, c: Coefficients, like: Tensor) -> Tensor:
        return c["A"].mH
