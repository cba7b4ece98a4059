"""The route for errors that are not affine: a rough integration picks the branch, and Newton's method sharpens it.

Newton's method alone would change branch unseen. Here it moves each state to where the error is exactly what the law
says, and only a little way if there are several branches. Whenever that fails, the network is integrated in full.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.linalg import frobenius
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Segment
from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.routes.base import Unfit
from torchznn.zeroing.routes.error_coordinates import ErrorCoordinates
from torchznn.zeroing.routes.rank_check import Volumes
from torchznn.zeroing.routes.vector_field import NetworkFlow

_ROUGH = 1e-4
# Newton's method may move a state this many rough tolerances.
_REACH = 50
_ITERATIONS = 16


class Guided(ErrorCoordinates):
    def begin(self, c: Coefficients, first: States, segment: Segment, times: np.ndarray) -> Coefficients:
        assembly, (function,) = self.assembly, self.assembly.error_functions
        if math.prod(function.shape) != math.prod(function.error_shape):
            raise Unfit
        self.head, self.first = c.head(), first["Y"]
        c = super().begin(c, first, segment, times)
        rtol = max(self.settings.rtol, _ROUGH)
        self.rough = self.settings_for(
            (times[-1] - times[0]) / 2,
            rtol=rtol,
            atol=self.atol * rtol / max(self.settings.rtol, 1e-8),
            breakpoints=(),
            progress=self.settings.progress and (lambda share: self.report_progress(times[0] + share * np.ptp(times))),
        )
        y = assembly.pack(first)[0]
        try:
            with torch.no_grad():
                guide, stats = integrate(
                    NetworkFlow(assembly, y, None, self.rough), y, torch.from_numpy(times).to(y.device), self.rough
                )
        except SolverError as error:
            raise Unfit from error
        self.guide, self.used = assembly.unpack(guide)["Y"], 0
        self.determinants: list[Tensor] = []
        self.stats.update(
            method=f"{stats['method']} + Newton", evaluations=self.stats["evaluations"] + stats["evaluations"]
        )
        return c

    def growth(self, function: ErrorFunction, segment: Segment) -> float:
        inverse = torch.linalg.inv_ex(function.jacobian(self.head, self.first)[1]).inverse
        return max(1.0, float(frobenius(inverse).nan_to_num(0, 0).max()))

    def state(self, function: ErrorFunction, c: Coefficients, earlier: States, error: Tensor | None) -> Tensor:
        y = guide = self.guide[self.used : self.used + len(c.t)]
        self.used += len(c.t)
        target = 0 if error is None else error

        def step(jacobian: Tensor, excess: Tensor) -> Tensor:
            column = as_real(excess).reshape(*jacobian.shape[:-1], 1)
            return from_real(torch.linalg.solve_ex(jacobian, column).result.reshape(as_real(y).shape), y)

        with torch.no_grad():
            size = frobenius(guide)
            for _ in range(_ITERATIONS):
                measured, jacobian = function.jacobian(c, y)
                change = step(jacobian, measured - target)
                y = y - change
                if (frobenius(change) <= self.atol + self.settings.rtol * size).all():
                    break
            else:
                raise Unfit
            if function.branches:
                if not (frobenius(y - guide) <= _REACH * (self.rough.atol + self.rough.rtol * size.amax(0))).all():
                    raise Unfit
                self.determinants.append(torch.stack(torch.linalg.slogdet(jacobian)))
        # One more step carries the gradient, by the implicit function theorem.
        return y - step(jacobian, function.error(c, {"Y": y}) - target) if torch.is_grad_enabled() else y

    def verify(self, segment: Segment, times: np.ndarray, known: Volumes) -> None:
        """Branches come close where the Jacobian is nearly singular, and a rough integration may cross over there."""
        if self.determinants:
            signs, volume = torch.cat(self.determinants, 1)[:, : len(times)].reshape(2, len(times), -1)
            falls, rises = volume[:-2] - volume[1:-1], volume[2:] - volume[1:-1]
            if (signs != signs[0]).any() or ((falls >= 0) & (rises >= 0) & (falls + rises > 0.5)).any():
                raise Unfit
