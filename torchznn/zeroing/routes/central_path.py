"""The route for quadratic programs: the law gives the error, and an interior-point method the state that has it.

The program is convex, so each error has one state and nothing needs following between the times. Multipliers may jump
there, and a linear program's solution too, as no integrator could let them.
"""

import numpy as np
import torch
from torch import Tensor

from torchznn.core.errors import SolverError
from torchznn.core.ode.flow import Segment
from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.problems.complementarity import Complementarity, require_solved
from torchznn.zeroing.routes.error_coordinates import ErrorCoordinates, Unfinished

# The time at which the solutions end is found by this many searches, each among this many times.
_SEARCHES = 4
_CANDIDATES = 32
# How many times larger than a change in the error the change in the state is taken to be, in the program's units.
_GROWTH = 100.0


class CentralPath(ErrorCoordinates):
    def run(self) -> None:
        super().run()
        self.stats["method"] = "interior point"

    def growth(self, function: ErrorFunction, segment: Segment) -> float:
        assert isinstance(function, Complementarity)
        state, row = function.units
        return _GROWTH * max(1.0, float(state[..., : function.layout.unknowns, :].min() / row.min()))

    def state(self, function: ErrorFunction, c: Coefficients, earlier: States, error: Tensor | None) -> Tensor:
        assert isinstance(function, Complementarity)
        z, outcomes = function.state_for(c, error)
        if len(failed := outcomes.nonzero()):
            row = int(failed[0, 0])
            time = float(c.t[row])
            before = float(c.t[row - 1]) if row else self.times[max(int(np.searchsorted(self.times, time)) - 1, 0)]
            try:
                self._find_end(function, before, time)
            except SolverError as failure:
                raise Unfinished from failure
        return z

    @torch.no_grad()
    def _find_end(self, function: Complementarity, good: float, bad: float) -> None:
        """Raise with the cause for which there is no state at the time `bad`, and the time at which it sets in."""
        for search in range(_SEARCHES):
            times = np.linspace(good, bad, _CANDIDATES)
            c = self.coefficients(times)
            self.assembly.problem.check(c)
            outcomes = function.minimum(c)[1]
            if not len(failed := outcomes.nonzero()):
                break
            row = int(failed[0, 0])
            if search == _SEARCHES - 1 or row == 0:
                require_solved(outcomes, c.t)
            good, bad = times[row - 1], times[row]
        raise SolverError(
            f"Stopped at t = {bad:.6g}: the program has a solution there, but no state has the error that the law "
            "prescribes. The start, the noise or the smoothing asks for more room than the constraints leave. Start "
            "the multipliers at 0, or write a pair of opposite inequalities as an equality.",
            bad,
        )
