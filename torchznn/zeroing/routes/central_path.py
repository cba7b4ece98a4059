"""The route for quadratic programs: the law gives the error, and an interior-point method the state that has it.

The program is convex, so each error has one state and nothing needs following between the times. Multipliers may jump
there, and a linear program's solution too, as no integrator could let them.
"""

import numpy as np
import torch
from torch import Tensor

from torchznn.core.modes import to_numpy
from torchznn.core.ode.failures import indices
from torchznn.core.ode.flow import Segment, Settings
from torchznn.zeroing.assembly import Assembly
from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.problems.complementarity import Complementarity, explain
from torchznn.zeroing.routes.error_coordinates import ErrorCoordinates

# The time at which the solutions end is found by this many searches, each among this many times.
_SEARCHES = 4
_CANDIDATES = 32
# How many times larger than a change in the error the change in the state is taken to be, in the program's units.
_GROWTH = 100.0
_NO_STATE = (
    "the program has a solution there, but no state has the error that the law prescribes. The start, the noise or "
    "the smoothing asks for more room than the constraints leave. Start the multipliers at 0, or write a pair of "
    "opposite inequalities as an equality."
)


class CentralPath(ErrorCoordinates):
    method = "interior point"

    @staticmethod
    def suits(assembly: Assembly, settings: Settings) -> bool:
        return settings.surveyed and isinstance(assembly.error_functions[-1], Complementarity)

    def growth(self, function: ErrorFunction, segment: Segment) -> float:
        assert isinstance(function, Complementarity)
        state, row = function.units
        return _GROWTH * max(1.0, float(state[..., : function.layout.unknowns, :].min() / row.min()))

    def state(self, function: ErrorFunction, c: Coefficients, earlier: States, error: Tensor | None) -> Tensor:
        assert isinstance(function, Complementarity)
        z, outcomes = function.state_for(c, error)
        if not outcomes.any():
            return z
        unsolved = np.broadcast_to(to_numpy(outcomes != 0), (len(c.t), *self.batch))
        rows = np.where(unsolved.any(0) & ~self.failures.mask, unsolved.argmax(0), -1)
        times = to_numpy(c.t)
        for row in np.unique(rows[rows >= 0]).tolist():
            before = times[row - 1] if row else self.times[max(int(np.searchsorted(self.times, times[0])) - 1, 0)]
            self._report_ends(function, rows == row, before, times[row])
        return z.masked_fill((outcomes != 0)[..., None, None], 0)

    @torch.no_grad()
    def _report_ends(self, function: Complementarity, members: np.ndarray, good: float, bad: float) -> None:
        """Enter why some `members` have no state at the time `bad`, and the time at which that sets in."""
        # The members of a batch share their candidates, so theirs is one search.
        for _ in range(1 if self.batch else _SEARCHES):
            times = np.linspace(good, bad, _CANDIDATES)
            c = self.coefficients(times)
            self.assembly.problem.check(c)
            outcomes = np.broadcast_to(to_numpy(function.minimum(c)[1]), (len(times), *self.batch))
            rows = np.asarray((outcomes != 0).argmax(0))
            if not outcomes.any() or rows.min() == 0:
                break
            good, bad = times[rows.min() - 1], times[rows.min()]
        for member in indices(members):
            time, outcome = float(times[rows[member]]), int(outcomes[rows[member], *member])
            if outcome:
                self.failures.add(self.failures.mask_of([member]), time, explain(outcome, f"t = {time:.6g}"))
            else:
                self.failures.add(self.failures.mask_of([member]), bad, f"Stopped at t = {bad:.6g}: {_NO_STATE}")
