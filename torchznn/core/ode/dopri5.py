"""torchdiffeq's dopri5 with a leaner step, which `solve` uses in its place."""

import math
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.dopri5 import Dopri5Solver
from torchdiffeq._impl.interp import _interp_fit
from torchdiffeq._impl.rk_common import _RungeKuttaState


def _table() -> Tensor:
    """Weights on the seven slopes: a row for each stage, one for the error, and four for the interpolant."""
    tableau = Dopri5Solver.tableau
    slopes = torch.eye(7, dtype=torch.float64, device="cpu")
    stages = [row @ slopes[: len(row)] for row in tableau.beta]
    polynomial = _interp_fit(0 * slopes[0], tableau.c_sol, Dopri5Solver.mid, slopes[0], slopes[-1], 1.0)
    return torch.stack([*stages, tableau.c_error, *polynomial[1:]])


_TABLE = _table()


class Dopri5(Dopri5Solver):
    """The same steps, with each combination of slopes as one matrix product and the step control on the host."""

    def _before_integrate(self, t: Tensor) -> None:
        super()._before_integrate(t)
        self._table = _TABLE.to(self.y0)
        self._tolerances = float(self.rtol), float(self.atol)

    def _adaptive_step(self, state: Any) -> Any:
        start, dt = state.t1, float(state.dt)
        origin, shape, table = state.y1.reshape(-1), state.y1.shape, self._table * dt
        slopes = origin.new_empty(7, len(origin))
        slope = state.f1
        for stage in range(7):
            if slope.requires_grad or slopes.requires_grad:
                slopes = torch.cat([slopes[:stage], slope.to(origin.dtype).reshape(1, -1)])
            else:
                slopes[stage] = slope.reshape(-1)
            if stage < 6:
                y = torch.addmv(origin, slopes[: stage + 1].T, table[stage, : stage + 1]).view(shape)
                slope = self.func(start, y)
        error, *polynomial = (table[6:] @ slopes).view(5, *shape).unbind()
        with torch.no_grad():
            rtol, atol = self._tolerances
            ratio = float(self.norm(error / torch.maximum(state.y1.abs(), y.abs()).mul_(rtol).add_(atol)))
        factor = min(10.0, max(0.2 if ratio > 1 else 1.0, 0.9 * (ratio + 1e-30) ** -0.2)) if ratio < math.inf else 0.1
        if not ratio <= 1:
            return state._replace(t0=start, dt=state.dt * factor)
        return _RungeKuttaState(y, slope, start, start + dt, state.dt * factor, [state.y1, *polynomial])
