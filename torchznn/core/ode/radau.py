"""The stiff method: five-stage Radau IIA, of order 9 and L-stable, registered with torchdiffeq as "radau"."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchdiffeq._impl.odeint import SOLVERS
from torchdiffeq._impl.rk_common import RKAdaptiveStepsizeODESolver, _ButcherTableau, _RungeKuttaState

from torchznn.core.errors import InputError, SolverError
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.ode.adapter import Stages
from torchznn.core.ode.flow import Flow, Linearization, Segment

STAGES = 5
# Up to this many unknowns in a member, Newton's system over all stages is factorised whole.
COUPLED_SIZE = 96
_ITERATIONS = 24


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


class Radau(RKAdaptiveStepsizeODESolver):
    """Collocation, solved by Newton's method with each stage's own Jacobian.

    One frozen Jacobian would force tiny steps when stiff directions turn, as they do for a moving matrix.
    The error estimate is the jump in slope between one step's polynomial and the next one's. It is not damped
    for stiff components, so it bounds the error between the steps too. Gradients flow through the iterations.
    """

    order = STAGES + 1
    tableau = _ButcherTableau(torch.from_numpy(_NODES), [], *[torch.from_numpy(_MATRIX[-1])] * 2)
    mid = torch.from_numpy(_NODES)

    def _before_integrate(self, t: Tensor) -> None:
        super()._before_integrate(t)
        if len(self.step_t) or len(self.jump_t):
            raise InputError("radau takes neither step_t nor jump_t; give tz.solve the breakpoints.")
        self._driven = isinstance(self.func, Stages)
        self._stages = self.func
        if not self._driven:
            self._stages = Stages(Flow(self.func), Segment(0, math.inf, -math.inf, math.inf), self.y0.device)
            self._stages.use(type(self))
        self._matrix, self._fit = (torch.from_numpy(x).to(self.y0) for x in (_MATRIX, _FIT))
        self._powers = torch.arange(1, STAGES + 1, device=self.y0.device).to(self.y0)
        self._refusals = 0
        self._previous: tuple[float, Tensor] | None = None
        self._enough = max(0.01, 20 * torch.finfo(self.y0.dtype).eps / max(float(self.rtol.max()), 1e-14))

    def _adaptive_step(self, state: Any) -> Any:
        y, slope, start = state.y1, state.f1, state.t1
        dt = float(state.dt.detach().clamp(self.min_step, self.max_step))
        if not self._driven:
            if not start + dt > start:
                raise SolverError(f"radau stopped at t = {start:.6g}: the step has shrunk to nothing.", float(start))
            self._stages.prepare(float(start), dt)
        self.func.callback_step(start, y, state.dt)
        increments = self._collocate(y, dt)
        ratio = math.inf
        if increments is not None:
            polynomial = _mix(self._fit, increments)
            scale = self.atol + self.rtol * torch.maximum(y.abs(), (y + increments[-1]).abs())
            ratio = 0.1 * float(self.norm((dt * slope - polynomial[0]).detach() / scale.detach()))
        factor = min(5.0, max(0.2, 0.85 * (ratio + 1e-10) ** (-1 / self.order))) if ratio < math.inf else 0.3
        self._refusals = 0 if ratio <= 1 else self._refusals + 1
        # Refusals in a row mean a transient on a far shorter scale.
        following = self._stages.clock(dt * factor * (0.1 if self._refusals > 2 else 1))
        if increments is None or not (ratio <= 1 or dt <= self.min_step):
            self.func.callback_reject_step(start, y, state.dt)
            return state._replace(t0=start, dt=following)
        self.func.callback_accept_step(start, y, state.dt)
        self._previous = dt, polynomial.detach()
        # The polynomial's slope equals the field's there, without the noise that stiffness puts into the field.
        slope = _mix(self._powers, polynomial.detach()) / dt
        return _RungeKuttaState(y + increments[-1], slope, start, start + dt, following, [y, *polynomial])

    def _predict(self, y: Tensor, dt: float) -> Tensor:
        if self._previous is None:
            return y.new_zeros(STAGES, *y.shape)
        before, polynomial = self._previous
        weights = (1 + _NODES[:, None] * dt / before) ** np.arange(1, STAGES + 1) - 1
        return _mix(torch.from_numpy(weights).to(y), polynomial)

    def _collocate(self, y: Tensor, dt: float) -> Tensor | None:
        """The stages' increments Z = dt·A·f(y + Z), or None if Newton's method does not find them."""
        frames, flow = self._stages.frames, self._stages.flow
        increments = self._predict(y, dt)
        scale = (self.atol + self.rtol * torch.maximum(y.abs(), (y + increments[-1]).abs())).detach()
        correct, coupled, last, stalls = None, True, math.inf, 0
        for iteration in range(_ITERATIONS):
            points = (y + increments).unbind()
            rates = torch.stack([self._stages.rate(frame, x) for frame, x in zip(frames, points, strict=True)])
            if correct is None:
                if not rates.isfinite().all():
                    return None
                with torch.no_grad():
                    parts = flow.linearize(frames, (y + increments).detach(), stalls > 0)
                coupled = all(isinstance(part, Tensor) and part.shape[-1] <= COUPLED_SIZE for part in parts)
                correct = _coupled(parts, dt, self._matrix.real, y) if coupled else _stage_by_stage(parts, dt, y)
            change = correct(dt * _mix(self._matrix, rates) - increments)
            increments = increments + change
            size = float(self.norm(change.detach().abs().amax(0) / scale))
            # The gradient converges with the iteration even where the state has nothing left to correct.
            settled = not change.requires_grad or iteration >= (1 if coupled else 8)
            if settled and (size < self._enough or 0.5 * last < size < 0.3):
                return increments
            if size > self._enough and not size < (0.3 if coupled and not stalls else 0.8) * last:
                correct, stalls = None, stalls + 1
                if stalls > 4 or not math.isfinite(size):
                    return None
                size = math.inf if size > last else size
            last = size
        return None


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


SOLVERS["radau"] = Radau
