"""The stiff method: five-stage Radau IIA, of order 9 and L-stable, registered with torchdiffeq as "radau"."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.guards import first_order_only, is_differentiated
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.modes import in_forward_mode
from torchznn.core.ode.adapter import register_stepper
from torchznn.core.ode.flow import Linearization
from torchznn.core.ode.stepper import Accuracy, Evaluator, Stepper, Trial
from torchznn.core.tensors import irregular_like

STAGES = 5
# Up to this many unknowns in a member, Newton's system over all stages is factorised whole.
COUPLED_SIZE = 96
_ITERATIONS = 24
# After stalling so many times with a change that undoes the one before, the iteration is damped.
_REVERSALS = 8
_DAMPED_ITERATIONS = 12
_OFF_CUSP = 1e-5
# Stage by stage, the derivative of the solution takes so many iterations to converge.
_GRADIENT_ITERATIONS = 8
# Newton's method has converged when a change is this share of the tolerance.
_CONVERGED = 0.01
# The times that Newton's method may stall and get a fresh Jacobian within one step.
_MOST_STALLS = 4
# The error within a step, as a share of the jump in slope times the step.
_ERROR_WEIGHT = 0.1
_SAFETY = 0.85
_MOST_GROWTH = 5.0
_MOST_SHRINKAGE = 0.2
_AFTER_DIVERGENCE = 0.3


def _coefficients() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The nodes, the Runge-Kutta matrix, its Crout factor, and the map from stages to polynomial coefficients."""
    nodes = (np.polynomial.Legendre([0] * (STAGES - 1) + [-1, 1]).roots().real + 1) / 2
    nodes[-1] = 1.0
    powers = np.arange(1, STAGES + 1)
    matrix = nodes[:, None] ** powers / powers @ np.linalg.inv(nodes[:, None] ** (powers - 1))
    lower = matrix.copy()
    for i in range(STAGES):
        lower[:, i + 1 :] -= np.outer(lower[:, i], lower[i, i + 1 :] / lower[i, i])
    return nodes, matrix, lower, np.linalg.inv(nodes[:, None] ** powers)


_NODES, _MATRIX, _LOWER, _FIT = _coefficients()


def _mix(weights: Tensor, stack: Tensor) -> Tensor:
    return torch.tensordot(weights, stack, 1)


class Radau(Stepper):
    """Collocation, solved by Newton's method with each stage's own Jacobian.

    One frozen Jacobian would force tiny steps when stiff directions turn, as they do for a moving matrix.
    The error estimate is the jump in slope between one step's polynomial and the next one's. It is not damped
    for stiff components, so it bounds the error between the steps too. Gradients flow through the iterations.
    """

    order = STAGES + 1

    def __init__(self, evaluator: Evaluator, accuracy: Accuracy) -> None:
        super().__init__(evaluator, accuracy)
        y = evaluator.y0
        self._nodes = torch.from_numpy(_NODES).to(y.device)
        self._matrix = torch.from_numpy(_MATRIX).to(y)
        self._fit = torch.from_numpy(_FIT).to(y)
        self._powers = torch.arange(1, STAGES + 1, device=y.device).to(y)
        self._refusals = 0
        self._reversals = 0
        self._previous: tuple[float, Tensor] | None = None
        rtol = max(float(torch.as_tensor(accuracy.rtol, dtype=torch.float64, device="cpu").max()), 1e-14)
        self._enough = max(_CONVERGED, 20 * torch.finfo(y.dtype).eps / rtol)

    def forget(self) -> None:
        self._previous = None

    def attempt(self, y: Tensor, slope: Tensor, start: float, dt: float) -> Trial:
        increments, change = self._collocate(self.evaluator.frames(self._nodes * dt + start), y, dt)
        if increments is None:
            return Trial(False, y, slope, (), change, self._next_dt(dt, math.inf))
        polynomial = _mix(self._fit, increments)
        end = y + increments[-1]
        error = _ERROR_WEIGHT * (dt * slope - polynomial[0]).detach() / self.accuracy.scale(y, end)
        ratio = float(self.accuracy.norm(error))
        if ratio <= 1:
            self._previous = dt, polynomial.detach()
        # The polynomial's slope equals the field's there, without the noise that stiffness puts into the field.
        slope = _mix(self._powers, polynomial.detach()) / dt
        return Trial(ratio <= 1, end, slope, [y, *polynomial], error, self._next_dt(dt, ratio))

    def _next_dt(self, dt: float, ratio: float) -> float:
        factor = _AFTER_DIVERGENCE
        if ratio < math.inf:
            factor = min(_MOST_GROWTH, max(_MOST_SHRINKAGE, _SAFETY * (ratio + 1e-10) ** (-1 / self.order)))
        self._refusals = 0 if ratio <= 1 else self._refusals + 1
        # Refusals in a row mean a transient on a far shorter scale.
        return dt * factor * (0.1 if self._refusals > 2 else 1)

    def _predict(self, y: Tensor, dt: float) -> Tensor:
        if self._previous is None:
            return y.new_zeros(STAGES, *y.shape)
        before, polynomial = self._previous
        weights = (1 + _NODES[:, None] * dt / before) ** np.arange(1, STAGES + 1) - 1
        return _mix(torch.from_numpy(weights).to(y), polynomial)

    def _collocate(self, frames: Sequence[Any], y: Tensor, dt: float) -> tuple[Tensor | None, Tensor]:
        """The stages' increments Z = dt·A·f(y + Z), or None if Newton's method does not find them.

        With them comes each entry's last change, as a share of its tolerance.
        """
        evaluator = self.evaluator
        increments = self._predict(y, dt)
        scale = self.accuracy.scale(y, y + increments[-1])
        correct, coupled, last, stalls = None, True, math.inf, 0
        damping = _Damping() if self._overshoots else None
        previous = None
        for iteration in range(_ITERATIONS if damping is None else _DAMPED_ITERATIONS):
            points = y + increments
            rates = self._rates(frames, points)
            if correct is None or damping is not None:
                if not rates.isfinite().all():
                    return None, 0 * rates.detach().sum(0)
                points = points if damping is None else _off_cusp(points, scale)
                correct, coupled = self._newton_solver(frames, points.detach(), dt, stalls > 0)
            change = evaluator.still(correct(dt * _mix(self._matrix, rates) - increments))
            change = change if damping is None else damping(change)
            increments = increments + change
            shares = change.detach().abs().amax(0) / scale
            size = float(self.accuracy.norm(shares))
            # The gradient converges with the iteration even where the state has nothing left to correct.
            settled = not (change.requires_grad or in_forward_mode()) or iteration >= (
                1 if coupled else _GRADIENT_ITERATIONS
            )
            if damping is None and settled and (size < self._enough or 0.5 * last < size < 0.3):
                return increments, shares
            # Changes that grow, however small, are leaving a cusp.
            if damping is not None and iteration and size <= min(self._enough, last):
                return self._with_gradient(frames, y, increments, dt, scale), shares
            if not math.isfinite(size):
                break
            if damping is None and size > self._enough and not size < (0.3 if coupled and not stalls else 0.8) * last:
                correct, stalls = None, stalls + 1
                self._reversals += previous is not None and _reverses(previous / scale, change.detach() / scale)
                if stalls > _MOST_STALLS:
                    break
                size = math.inf if size > last else size
            last, previous = size, change.detach()
        return None, shares

    def _with_gradient(self, frames: Sequence[Any], y: Tensor, increments: Tensor, dt: float, scale: Tensor) -> Tensor:
        """The increments of a damped iteration, with the derivative that full steps of no length give them."""
        if not is_differentiated(increments):
            return increments
        increments = increments.detach()
        correct, coupled = self._newton_solver(frames, _off_cusp(y.detach() + increments, scale), dt, False)
        for _ in range(1 if coupled else _GRADIENT_ITERATIONS):
            change = self.evaluator.still(
                correct(dt * _mix(self._matrix, self._rates(frames, y + increments)) - increments)
            )
            increments = increments + (change - change.detach())
        return first_order_only(increments, "The solution of a field with a cusp", "Smooth the cusp for a second one.")

    def _rates(self, frames: Sequence[Any], points: Tensor) -> Tensor:
        return torch.stack([self.evaluator.rate(frame, y) for frame, y in zip(frames, points.unbind(), strict=True)])

    @property
    def _overshoots(self) -> bool:
        """Whether Newton's method has been seen to jump to and fro, as it does across the cusp of sign(e)·|e|^r."""
        return self._reversals >= _REVERSALS and self.evaluator.flow.may_have_cusps

    @torch.no_grad()
    def _newton_solver(
        self, frames: Sequence[Any], points: Tensor, dt: float, cautious: bool
    ) -> tuple[Callable[[Tensor], Tensor], bool]:
        """Solves with Newton's matrix, and whether they are exact."""
        self.evaluator.jacobians += self._overshoots
        parts = self.evaluator.flow.linearize(frames, points, cautious)
        if all(isinstance(part, Tensor) and part.shape[-1] <= COUPLED_SIZE for part in parts):
            return _coupled(parts, dt, self._matrix.real, points[0]), True
        return _stage_by_stage(parts, dt, points[0]), False


def _off_cusp(points: Tensor, scale: Tensor) -> Tensor:
    """Exactly at a cusp the slope is infinite, or passes for zero."""
    return points + _OFF_CUSP * scale * irregular_like(points)


def _reverses(before: Tensor, after: Tensor) -> bool:
    return bool((before.conj() * after).real.sum() < -0.5 * before.norm() * after.norm())


class _Damping:
    """Shortens each entry's Newton step to the secant step, which brackets a root that the full step overshoots."""

    def __init__(self) -> None:
        self.share: Tensor | float = 1.0
        self.previous: Tensor | None = None

    def __call__(self, change: Tensor) -> Tensor:
        full = as_real(change.detach())
        if self.previous is not None:
            secant = 1 / (1 - full / self.previous).nan_to_num(1.0).clamp(min=0.5)
            self.share = (self.share * secant.clamp(min=0.01)).clamp(max=1)
        self.previous = full
        return from_real(as_real(change) * self.share, change)


def _coupled(jacobians: Sequence[Any], dt: float, matrix: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """Solves with Newton's matrix, whose block (i, j) is δᵢⱼI − dt·Aᵢⱼ·Jⱼ."""
    stacked = torch.stack(list(jacobians), -2)
    batch, size = stacked.shape[:-3], STAGES * stacked.shape[-1]
    system = (-dt * matrix[:, None, :, None] * stacked.unsqueeze(-4)).reshape(*batch, size, size)
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    factors, pivots, _ = torch.linalg.lu_factor_ex(system)

    def correct(residual: Tensor) -> Tensor:
        real = as_real(residual)
        column = real.reshape(STAGES, *batch, -1).movedim(0, -2).reshape(*batch, size, 1)
        solved = torch.linalg.lu_solve(factors, pivots, column).reshape(*batch, STAGES, -1)
        return from_real(solved.movedim(-2, 0).reshape(real.shape), y)

    return correct


def _shifted(part: Linearization, shift: float, y: Tensor) -> Callable[[Tensor], Tensor]:
    if not isinstance(part, Tensor):
        return part(shift)
    system = -part
    system.diagonal(dim1=-2, dim2=-1).add_(shift)
    factors, pivots, _ = torch.linalg.lu_factor_ex(system)

    def solve(b: Tensor) -> Tensor:
        real = as_real(b)
        return from_real(torch.linalg.lu_solve(factors, pivots, real.reshape(*part.shape[:-1], 1)).view(real.shape), y)

    return solve


def _stage_by_stage(parts: Sequence[Linearization], dt: float, y: Tensor) -> Callable[[Tensor], Tensor]:
    """The same with A's lower Crout factor in place of A: more iterations, but only solves with σI − Jᵢ."""
    shifts = [1 / (dt * float(_LOWER[i, i])) for i in range(STAGES)]
    solvers = [_shifted(part, shift, y) for part, shift in zip(parts, shifts, strict=True)]

    def correct(residual: Tensor) -> Tensor:
        changes: list[Tensor] = []
        images: list[Tensor] = []
        for row, shift, solve, b in zip(_LOWER.tolist(), shifts, solvers, residual, strict=True):
            for weight, image in zip(row, images, strict=False):
                b = torch.add(b, image, alpha=dt * weight)
            changes.append(solve(shift * b))
            images.append(shift * (changes[-1] - b))
        return torch.stack(changes)

    return correct


register_stepper("radau", Radau)
