"""Convex quadratic programs."""

from typing import Any

import torch
from torch import Tensor

from torchznn.core.errors import InputError, SolverError
from torchznn.core.linalg import Factor, blocks, frobenius, identity
from torchznn.core.sources import as_signal
from torchznn.core.tensors import positive
from torchznn.zeroing.coefficients import Coefficients
from torchznn.zeroing.laws import Drive
from torchznn.zeroing.problem import Problem, size_of
from torchznn.zeroing.stages import Stage, States
from torchznn.zeroing.weighted import PlainIfRegular

_ITERATIONS = 100


class _Complementarity(Stage):
    """The optimality conditions, with w = Kz − r: E is w, but φ(−wᵢ, zᵢ) in the rows of the inequalities.

    φ(a, b) = a + b − √(a² + b² + 2ε) vanishes where a > 0, b > 0 and ab = ε.
    """

    is_residual = True

    def __init__(self, shape: tuple[int, ...], free: int, smoothing: float) -> None:
        super().__init__(shape)
        self.free, self.smoothing = free, smoothing

    def linearize(self, K: Tensor, r: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """E, and vectors u and v with dE = u ⊙ dw + v ⊙ dz."""
        w = K @ z - r
        slack, multiplier = -w[..., self.free :, :], z[..., self.free :, :]
        smoothing = max(self.smoothing, torch.finfo(z.dtype).eps ** 2 * 100)
        radius = (slack**2 + multiplier**2 + 2 * smoothing).sqrt()

        def spare(a: Tensor, b: Tensor) -> Tensor:
            """1 − a/radius, without cancellation."""
            return torch.where(a > 0, (b**2 + 2 * smoothing) / (radius + a.abs()), radius - a) / radius

        free = w[..., : self.free, :]
        error = blocks([[free], [slack + multiplier - radius]])
        u = blocks([[torch.ones_like(free)], [-spare(slack, multiplier)]])
        return error, u, blocks([[torch.zeros_like(free)], [spare(multiplier, slack)]])

    def jacobian(self, c: Coefficients, y: Tensor) -> tuple[Tensor, Tensor]:
        error, u, v = self.linearize(c["A"], c["B"], y)
        return error, u * c["A"] + torch.diag_embed(v[..., 0])

    def error(self, c: Coefficients, states: States) -> Tensor:
        return self.linearize(c["A"], c["B"], states["Y"])[0]

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        return c["A"], c["B"], c.rates["A"], c.rates["B"]

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        (K, r, dK, dr), z = frame, states["Y"]
        error, u, v = self.linearize(K, r, z)
        return torch.linalg.solve_ex(u * K + torch.diag_embed(v[..., 0]), drive(error) - u * (dK @ z - dr)).result

    def invertible(self, c: Coefficients, states: States) -> bool:
        return True

    def check(self, c: Coefficients, states: States) -> None:
        K = c["A"] / frobenius(c["A"])[..., None, None].clamp(min=1e-30)
        if not Factor(K - torch.diag((torch.arange(K.shape[-1], device=K.device) >= self.free).to(K))).full:
            raise InputError(
                f"The quadratic program has no unique solution at t = {c.t[0]:.6g}: its equalities are dependent, or H "
                "is flat in a direction that no constraint bounds. Drop the repeated rows, or add a little to H."
            )


class QuadraticProgram(Problem):
    """Minimise ½xᵀH(t)x + p(t)ᵀx subject to A(t)x = b(t) and C(t)x ≤ d(t).

    The networks zero the optimality conditions, whose norm is the residual. `sol.y` is x, and `sol.states` holds
    "equality_multipliers" and "inequality_multipliers". The default start is 0.

    Args:
        H: a real signal, (*batch, n, n), positive semidefinite; its symmetric part counts.
        p: (*batch, n).
        A: (*batch, m, n), or None.
        b: (*batch, m).
        C: (*batch, q, n), or None.
        d: (*batch, q).
        smoothing: each slack times its multiplier tends to this, in place of 0. It moves x by about its root
            at the moment when a constraint turns active, and by about itself at other times.

    >>> problem = tz.QuadraticProgram(H=[[1.0]], p=["-t"], C=[[1.0]], d=[1.0])  # x follows t, up to 1
    >>> tz.solve(tz.ZNN(problem), None, [0.0, 0.5, 2.0]).y[1:].round(decimals=6).tolist()
    [[0.5], [1.0]]
    """

    def __init__(
        self, H: Any, p: Any, A: Any = None, b: Any = None, C: Any = None, d: Any = None, smoothing: float = 1e-14
    ) -> None:
        super().__init__(["p", "b", "d"], H=as_signal(H, "H"), p=as_signal(p, "p"), A=A, b=b, C=C, d=d)
        signals = self.signals
        if any(signal.is_complex for signal in signals.values()):
            raise InputError("A quadratic program must be real; one of its coefficients is complex.")
        n = signals["H"].shape[-1]
        rows = {}
        for matrix, vector in ("Hp", "Ab", "Cd"):
            if (matrix in signals) != (vector in signals):
                raise InputError(f"{matrix} and {vector} go together; give both or neither.")
            rows[matrix] = signals[vector].shape[-1] if vector in signals else 0
            if matrix in signals and (signals[matrix].shape[-2:] != (rows[matrix], n) or rows["H"] != n):
                raise InputError(
                    f"{matrix} is {size_of(signals[matrix])} and {vector} has shape {signals[vector].shape}. "
                    f"With {n} unknowns, {matrix} needs {n} columns and {vector} must be a vector with an entry for "
                    "each of its rows; H is square."
                )
        self.shape, self.counts, self.names = (n,), tuple(rows.values()), ["A", "B"]
        self._stage = _Complementarity(self.state_shape, n + rows["A"], positive(smoothing, "smoothing"))

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (sum(self.counts),)

    def assemble(self, parts: dict[str, Tensor], one: int) -> dict[str, Tensor]:
        """The symmetric system Kz = r over x and the multipliers, as if every constraint were active."""
        H, size = parts["H"], sum(self.counts[1:])
        rows = blocks([[parts.get(name, H.new_zeros(0, H.shape[-1]))] for name in "AC"])
        K = blocks([[(H + H.mT) / 2, rows.mT], [rows, H.new_zeros(size, size)]])
        return {"A": K, "B": blocks([[-parts["p"]], *([parts[name]] for name in "bd" if name in parts)])}

    def check(self, c: Coefficients) -> None:
        n, m, _ = self.counts
        K = c["A"].detach()
        rows = K[..., n : n + m, :n]
        free = identity(n, K) - Factor(rows).pinv @ rows if m else identity(n, K)
        values = torch.linalg.eigvalsh(free @ K[..., :n, :n] @ free)[..., 0]
        if (bad := values < -(torch.finfo(K.dtype).eps ** 0.75) * frobenius(K)).any():
            raise InputError(
                f"H must be positive semidefinite where the equalities hold, or the program has no minimum to track; "
                f"it has the eigenvalue {values[bad][0]:.3g} at t = {c.t[bad.nonzero()[0, 0]]:.6g}."
            )

    def zeroing_stage(self) -> Stage:
        return self._stage if self.counts[2] else PlainIfRegular(self.state_shape)

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        return self._stage.error(c, {"Y": y})

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        error, u, v = self._stage.linearize(c["A"], c["B"], y)
        return c["A"] @ (u * error) + v * error

    def direct(self, c: Coefficients) -> Tensor:
        if not self.counts[2]:
            return c.pinv("A") @ c["B"]
        return _interior_point(c["A"].double(), c["B"].double(), self._stage.free, c.t).to(c["A"].dtype)

    def complete(self, y: Tensor) -> Tensor:
        return torch.nn.functional.pad(y, (0, sum(self.counts[1:]))) if y.shape[-1:] == self.shape else y

    def split(self, state: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x, *rest = state.split(self.counts, -1)
        names = ("equality_multipliers", "inequality_multipliers")
        return x, {name: part for name, part in zip(names, rest, strict=True) if part.shape[-1]}

    def residual(self, t: Any, y: Any) -> Tensor:
        """The norm of the optimality conditions, for `y` that holds x followed by the multipliers."""
        return super().residual(t, y)


def _interior_point(K: Tensor, r: Tensor, free: int, t: Tensor) -> Tensor:
    """A primal-dual interior-point method on Kz + s = r, with s and z complementary past the row `free`."""
    bound = (torch.arange(K.shape[-1], device=K.device) >= free)[:, None]
    z = (bound * (1 + r.abs().amax(-2, keepdim=True)) * torch.ones_like(K[..., :1])).detach()
    s, tolerance = z.clone(), 1e-13 * (1 + frobenius(r.detach()))
    for _ in range(_ITERATIONS):
        residual, gap = K @ z + s - r, (s * z).sum(-2, keepdim=True) / bound.sum()
        done = (frobenius(residual) <= tolerance * (1 + frobenius(K) * frobenius(z))) & (
            gap[..., 0, 0] < tolerance**1.5
        )
        if done.all():
            return z
        safe = z.where(bound, 1)
        centring = (0.1 * gap / safe - s) * bound
        dz = torch.linalg.solve_ex(K - torch.diag_embed((s / safe)[..., 0]), -residual - centring).result
        ds = centring - s / safe * dz
        shrink = torch.maximum(-dz / safe, -ds / s.where(bound, 1)).where(bound, 0).amax(-2, keepdim=True).detach()
        length = (0.995 / shrink.clamp(min=0.995)).where(~done[..., None, None], 0)
        z, s = z + length * dz.nan_to_num(), s + length * ds.nan_to_num()
    time = float(t[(~done).nonzero()[0, 0]])
    raise SolverError(f"The quadratic program is infeasible or unbounded at t = {time:.6g}.", time)
