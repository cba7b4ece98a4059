"""Convex quadratic programs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchznn.core.errors import InputError, SolverError
from torchznn.core.linalg import Factor, blocks, frobenius, identity
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, positive
from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.error_functions.weighted import PlainIfRegular
from torchznn.zeroing.laws.law import Drive
from torchznn.zeroing.problems.base import Problem, size_of

_ITERATIONS = 100


class _Complementarity(ErrorFunction):
    """The optimality conditions, with w = Kz − r: E is w, but φ(−wᵢ, zᵢ) in the rows of the inequalities.

    φ(a, b) = a + b − √(a² + b² + 2ε) vanishes where a > 0, b > 0 and ab = ε. `units` are those of w and z.
    """

    is_residual = has_jacobian = True

    def __init__(self, shape: tuple[int, ...], free: int, smoothing: float, units: tuple[Tensor, Tensor]) -> None:
        super().__init__(shape)
        self.free, self.smoothing, self.units = free, smoothing, units

    def linearize(self, K: Tensor, r: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """E, and vectors u and v with dE = u ⊙ dw + v ⊙ dz."""
        w = K @ z - r
        across, along = (unit.to(z)[..., self.free :, :] for unit in self.units)
        slack, multiplier = -w[..., self.free :, :] / across, z[..., self.free :, :] / along
        smoothing = max(self.smoothing, torch.finfo(z.dtype).eps ** 2 * 100)
        radius = (slack**2 + multiplier**2 + 2 * smoothing).sqrt()

        def spare(a: Tensor, b: Tensor) -> Tensor:
            """1 − a/radius, without cancellation."""
            return torch.where(a > 0, (b**2 + 2 * smoothing) / (radius + a.abs()), radius - a) / radius

        free = w[..., : self.free, :]
        total = slack + multiplier
        phi = torch.where(total > 0, 2 * (slack * multiplier - smoothing) / (total.abs() + radius), total - radius)
        error = blocks([[free], [across * phi]])
        u = blocks([[torch.ones_like(free)], [-spare(slack, multiplier)]])
        return error, u, blocks([[torch.zeros_like(free)], [across / along * spare(multiplier, slack)]])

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
        across, along = (unit.to(c["A"]) for unit in self.units)
        K = c["A"] / across * along.mT
        K = K / frobenius(K)[..., None, None].clamp(min=1e-30)
        if not Factor(K - torch.diag((torch.arange(K.shape[-1], device=K.device) >= self.free).to(K))).full:
            raise InputError(
                f"The quadratic program has no unique solution at t = {c.t[0]:.6g}: its equalities are dependent, or H "
                "is flat in a direction that no constraint bounds. Drop the repeated rows, or add a little to H."
            )


class QuadraticProgram(Problem):
    """Minimise ½xᵀH(t)x + p(t)ᵀx subject to A(t)x = b(t) and C(t)x ≤ d(t).

    The networks zero the optimality conditions, whose norm is the residual. `sol.y` is x, and `sol.states` holds
    "equality_multipliers" and "inequality_multipliers". The default start is 0; a start may be x, or x followed
    by the multipliers. The constraints that are active together must be independent.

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

    advice = " The program may be infeasible there, or its active constraints may depend on each other."
    inverted = ("A",)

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
        self._conditions = _Complementarity(
            self.state_shape, n + rows["A"], positive(smoothing, "smoothing"), self._units()
        )

    @torch.no_grad()
    def _units(self) -> tuple[Tensor, Tensor]:
        """Units for the rows of Kz − r and for z. They are 1 unless the program is scaled far from that."""
        n, m, _ = self.counts
        spans = [signal.span for signal in self.signals.values()]
        first, last = max(span[0] for span in spans), min(span[1] for span in spans)
        t = torch.tensor([0.0, 0.37, 1.0], dtype=torch.float64, device=self.placement()[1])
        try:
            c = self.coefficients(first + (last - first) * t if last < torch.inf else t, t.dtype, len(self.batch_shape))
        except InputError:
            return t.new_ones(self.state_shape[0], 1), t.new_ones(self.state_shape[0], 1)

        def unit(size: Tensor) -> Tensor:
            return size.where((size > 0) & size.isfinite() & (size.log10().abs() > 3), 1)

        rows = c["A"][..., :n].norm(dim=-1, keepdim=True).amax(0)
        curvature, reach = rows[..., :n, :].amax(-2, keepdim=True), c["B"].abs().amax(0)
        # x goes as far as the cost draws it or an equality puts it, unless every inequality stops it sooner.
        pull, bounds = reach[..., :n, :].amax(-2, keepdim=True), (reach / rows)[..., n:, :].nan_to_num(0, 0)
        limit = pad(bounds, (0, 0, 0, 1)).amax(-2, keepdim=True)
        size = torch.minimum((pull / curvature).nan_to_num(0), limit.where(limit > 0, torch.inf))
        size = unit(torch.maximum(size, pad(bounds[..., :m, :], (0, 0, 0, 1)).amax(-2, keepdim=True)))
        force, norms = unit(torch.maximum(curvature * size, pull)), unit(rows[..., n:, :])
        ones = t.new_ones(n, 1)
        return blocks([[force * ones], [norms * size]]), blocks([[size * ones], [force / norms]])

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
        across, along = (unit.to(c["A"]) for unit in self._conditions.units)
        K, r = c["A"].detach() / across * along.mT, c["B"].detach() / across
        if not self.counts[2] and not (factor := Factor(K)).full:
            bad = frobenius(K @ (factor.pinv @ r) - r) > torch.finfo(K.dtype).eps ** 0.5 * frobenius(r)
            if bad.any():
                raise InputError(
                    f"The quadratic program is infeasible or unbounded at t = {c.t[bad.nonzero()[0, 0]]:.6g}: its "
                    "equalities contradict each other, or the cost falls along a direction in which H is flat."
                )
        rows = K[..., n : n + m, :n]
        free = identity(n, K) - Factor(rows).pinv @ rows if m else identity(n, K)
        values = torch.linalg.eigvalsh(free @ K[..., :n, :n] @ free)[..., 0]
        if (bad := values < -(torch.finfo(K.dtype).eps ** 0.75) * frobenius(K)).any():
            raise InputError(
                f"H must be positive semidefinite where the equalities hold, or the program has no minimum to track; "
                f"it has a negative eigenvalue at t = {c.t[bad.nonzero()[0, 0]]:.6g}."
            )

    def audit(self, c: Coefficients) -> None:
        self.check(c)

    def scale(self, c: Coefficients) -> Tensor:
        return self._conditions.units[1][None, ..., 0, 0]

    def error_function(self) -> ErrorFunction:
        # Only the error function for inequalities works in units, which a badly scaled program needs.
        plain = not self.counts[2] and all((unit == 1).all() for unit in self._conditions.units)
        return PlainIfRegular(self.state_shape) if plain else self._conditions

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        return self._conditions.error(c, {"Y": y})

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        error, u, v = self._conditions.linearize(c["A"], c["B"], y)
        return c["A"] @ (u * error) + v * error

    def direct(self, c: Coefficients) -> Tensor:
        across, along = (unit.to(c.t.device) for unit in self._conditions.units)
        K, r = c["A"] / across * along.mT, c["B"] / across
        if not self.counts[2]:
            return (along * (Factor(K, eps=torch.finfo(c["A"].dtype).eps).pinv @ r)).to(c["A"].dtype)
        return (along * _interior_point(K, r, self._conditions.free, c.t)).to(c["A"].dtype)

    def complete(self, y: Tensor) -> Tensor:
        return pad(y, (0, sum(self.counts[1:]))) if y.shape[-1:] == self.shape else y

    def split(self, state: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x, *rest = state.split(self.counts, -1)
        names = ("equality_multipliers", "inequality_multipliers")
        return x, {name: part for name, part in zip(names, rest, strict=True) if part.shape[-1]}

    def residual(self, t: Any, y: Any) -> Tensor:
        """The norm of the optimality conditions, for x followed by multipliers, or for x with the optimal ones."""
        y = as_tensor(y, "y")
        if y.shape[-1:] == self.shape != self.state_shape:
            optimal = self.whole_solution(t)[..., self.shape[0] :].to(y)
            y = torch.cat([y, optimal.expand(*y.shape[:-1], -1)], -1)
        return super().residual(t, y)


def _interior_point(K: Tensor, r: Tensor, free: int, t: Tensor) -> Tensor:
    """A primal-dual interior-point method on Kz + s = r, with s and z complementary past the row `free`."""
    bound = (torch.arange(K.shape[-1], device=K.device) >= free)[:, None]
    s = (bound * r.abs().clamp(min=1) * torch.ones_like(K[..., :1])).detach()
    z = bound / s.clamp(min=1)
    for _ in range(_ITERATIONS):
        residual, gap = K @ z + s - r, (s * z).sum(-2, keepdim=True) / bound.sum()
        tolerance = 1e-13 * (1 + K.abs() @ z.abs() + r.abs())
        done = (residual.abs() <= tolerance).all((-2, -1)) & (gap[..., 0, 0] < 1e-19)
        if done.all():
            return z
        safe = z.where(bound, 1)
        centring = (0.1 * gap / safe - s) * bound
        # Rows of far bounds are scaled down, or pivoting would spread their rounding error.
        weight = 1 / (1 + s / safe)
        dz = torch.linalg.solve_ex(
            weight * (K - torch.diag_embed((s / safe)[..., 0])), -weight * (residual + centring)
        )[0]
        ds = centring - s / safe * dz
        shrink = torch.maximum(-dz / safe, -ds / s.where(bound, 1)).where(bound, 0).amax(-2, keepdim=True).detach()
        length = (0.995 / shrink.clamp(min=0.995)).where(~done[..., None, None], 0)
        z, s = z + length * dz.nan_to_num(), s + length * ds.nan_to_num()
    time = float(t[(~done).nonzero()[0, 0]])
    raise SolverError(f"The quadratic program is infeasible or unbounded at t = {time:.6g}.", time)
