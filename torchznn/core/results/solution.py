"""What `solve` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchznn.core.results.base import Result, table
from torchznn.core.results.plotting import MAX_LINES, draw_entries, draw_norm, panels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Solution(Result, kind="core.solution"):
    """A trajectory y(t).

    Attributes:
        t: the times, (T,).
        y: the state, (T, *batch, ...).
        residual: the problem's own measure of error, (T, *batch), measured from `y`; None if it has none.
        errors: the norms of the model's error functions by name, each (T, *batch).
        states: the model's other states by name, each (T, *batch, ...).
        stats: how it was computed; at least "method" and "evaluations".
        failed: which members could not be finished, (*batch); their values are NaN from that time on. It is None
            unless a member failed or `solve` was given on_failure="mask".
        failures: for each of those, a dict of its "member" (an index), its "time" and its "reason".

    >>> sol = tz.solve(tz.GZNN(tz.MatrixEquation([[2.0]], [["sin(t)"]])), None, [0.0, 1.0, 2.0])
    >>> sol.y.shape, list(sol.to_pandas().columns)
    (torch.Size([3, 1, 1]), ['y[0, 0]', 'residual', 'error E'])
    """

    t: Tensor
    y: Tensor
    residual: Tensor | None = None
    errors: dict[str, Tensor] = field(default_factory=dict)
    states: dict[str, Tensor] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)
    failed: Tensor | None = None
    failures: list[dict[str, Any]] = field(default_factory=list)

    def _stored(self) -> dict[str, Any]:
        unused = ("failed", "failures") if self.failed is None else ()
        return {name: value for name, value in super()._stored().items() if name not in unused}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Solution":
        """A copy with `function` applied to the state, the residual, the errors and the other states."""
        return replace(
            self,
            y=function(self.y),
            residual=None if self.residual is None else function(self.residual),
            errors={name: function(values) for name, values in self.errors.items()},
            states={name: function(values) for name, values in self.states.items()},
        )

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each time, with the state, the residual, the errors and the other states."""
        errors = {f"error {name}": norm for name, norm in self.errors.items()}
        return table(self.t, "t", {"y": self.y, "residual": self.residual, **errors, **self.states})

    def plot(self) -> "Figure":
        """The state's entries and, beside them, the residual and the errors."""
        norms = ({} if self.residual is None else {"residual": self.residual}) | self.errors
        figure, axes = panels(1, 2 if norms else 1)
        entries = self.y[0].numel()
        draw_entries(axes[0], self.t, self.y, "y")
        shown = f", first {MAX_LINES} of {entries} entries" if entries > MAX_LINES else ""
        axes[0].set(xlabel="t", title=("State (real part)" if self.y.is_complex() else "State") + shown)
        if entries <= 8:
            axes[0].legend(fontsize="small", ncols=2)
        for index, (name, norm) in enumerate(norms.items()):
            draw_norm(axes[1], self.t, norm, name, linestyle="--" if index else "-")
        if norms:
            axes[1].set(xlabel="t", title="Error norms")
            axes[1].legend(fontsize="small")
        return figure
