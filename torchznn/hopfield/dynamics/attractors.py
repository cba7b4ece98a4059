"""The complete map of a small network: where every state goes."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchznn.core.results.base import Result, to_numpy
from torchznn.core.results.plotting import panels
from torchznn.hopfield.states import as_states, decode, encode, spell

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_BARS = 12


@dataclass(repr=False, eq=False)
class Attractors(Result, kind="hopfield.attractors"):
    """Every fixed point and limit cycle of a constant network, from the largest basin down.

    States are numbered as binary numbers: the first neuron is the highest bit, and +1 is a set bit.

    Attributes:
        neurons: n.
        mode: "serial" or "parallel".
        periods: (A,). 1 for a fixed point, else the cycle's length in time steps.
        basin_sizes: (A,), how many of the 2ⁿ starts end in each attractor.
        codes: (A,), the least number of a state on each attractor.
        labels: (2ⁿ,), the attractor in which each start ends.
        successors: (2ⁿ,), the state after one parallel step or one serial sweep.

    >>> found = tz.DiscreteHopfield([[0, 1], [1, 0]]).attractors(mode="parallel")
    >>> found.periods.tolist(), found.basin_sizes.tolist()
    ([2, 1, 1], [2, 1, 1])
    >>> found.fixed_points.tolist(), found.cycles[0].tolist()
    ([[-1.0, -1.0], [1.0, 1.0]], [[-1.0, 1.0], [1.0, -1.0]])
    """

    neurons: int
    mode: str
    periods: Tensor
    basin_sizes: Tensor
    codes: Tensor
    labels: Tensor
    successors: Tensor

    def __len__(self) -> int:
        return len(self.periods)

    def __getitem__(self, index: int) -> Tensor:
        """The states (L, n) of one attractor in order; in serial mode, those at which a sweep begins."""
        successors = self._successors
        codes = [int(self.codes[index])]
        while (following := int(successors[codes[-1]])) != codes[0]:
            codes.append(following)
        return decode(self.codes.new_tensor(codes), self.neurons)

    @functools.cached_property
    def _successors(self) -> Any:
        return to_numpy(self.successors)

    @property
    def fixed_points(self) -> Tensor:
        """The fixed points (F, n), by their numbers."""
        return decode(self.codes[self.periods == 1].sort().values, self.neurons)

    @property
    def cycles(self) -> list[Tensor]:
        """The states of each attractor that is no fixed point."""
        return [self[index] for index in (self.periods > 1).nonzero()[:, 0].tolist()]

    def basin_of(self, x: Any) -> Tensor:
        """The index (*batch) of the attractor in which the states (*batch, n) end."""
        return self.labels[encode(as_states(x, "x", self.neurons).to(self.labels.device))].long()

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each attractor, with one of its states as signs."""
        import pandas as pd

        signs = str.maketrans("01", "-+")
        states = [f"{code:0{self.neurons}b}".translate(signs) for code in self.codes.tolist()]
        frame = {"state": states, "period": to_numpy(self.periods), "basin_size": to_numpy(self.basin_sizes)}
        return pd.DataFrame(frame).rename_axis("attractor")

    def plot(self) -> "Figure":
        """The largest basins as bars, and beside them every start in the colour of its attractor."""
        from matplotlib import colormaps, colors
        from matplotlib.ticker import MaxNLocator

        figure, (bars, chart) = panels(1, 2, figsize=(10.5, 3.8))
        shown = min(len(self), MAX_BARS)
        # The dark shade of each of the six pairs first, and then the light one.
        palette = [colormaps["Paired"]((2 * k + 1 + k // 6) % 12) for k in range(shown)]
        names = [
            spell(decode(code, self.neurons)) + (f" (period {period})" if period > 1 else "")
            for code, period in zip(self.codes[:shown], self.periods[:shown].tolist(), strict=True)
        ]
        bars.barh(range(shown), to_numpy(self.basin_sizes[:shown]), color=palette)
        bars.set_yticks(range(shown), names, family="monospace")
        bars.invert_yaxis()
        bars.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        some = f"The {shown} largest of {len(self):,} basins" if shown < len(self) else "Basins"
        bars.set(xlabel=f"starts, of {2**self.neurons:,}", title=f"{some}, {self.mode}")
        high = self.neurons // 2
        grid = to_numpy(self.labels.clamp(max=shown).reshape(2**high, -1))
        tints = colors.ListedColormap([*palette, (0.85, 0.85, 0.85, 1.0)])
        chart.imshow(grid, cmap=tints, vmin=-0.5, vmax=shown + 0.5, aspect="auto", interpolation="nearest")
        chart.grid(False)
        for axis, size, which in ((chart.yaxis, high, "first"), (chart.xaxis, self.neurons - high, "last")):
            ticks = torch.linspace(0, 2**size - 1, min(2**size, 4), device="cpu").round().long()
            axis.set_ticks(ticks.tolist(), [spell(state) for state in decode(ticks, size)], family="monospace", size=8)
            axis.set_label_text(f"{which} {size} neurons" if size != 1 else f"{which} neuron")
        chart.set_title("Where each start ends" + (" (grey: the rest)" if shown < len(self) else ""))
        return figure
