"""A function of time, tabulated as a piecewise polynomial."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torchznn.core.ode.collocation.accuracy import Tolerance
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.ode.collocation.mesh import Mesh
from torchznn.core.ode.collocation.panels import Panels, Piecewise
from torchznn.core.ode.collocation.windows import Attempt, Effort, windows


def tabulate(
    function: Callable[[np.ndarray], Tensor], mesh: Mesh, basis: Basis, tolerance: Tolerance, effort: Effort
) -> Iterator[Piecewise]:
    """Stretches of a `function` from times (T,) to values (T, ...), as `windows` yields them."""

    def sample(panels: Panels, start: Tensor, guess: Piecewise | None) -> Attempt:
        nodes = panels.by_panel(function(panels.times))
        starts = torch.cat([start[None], nodes[:-1, -1]])
        return Attempt(torch.cat([starts[:, None], nodes], 1), len(panels))

    return windows(sample, function(np.array([mesh.start]))[0], mesh, basis, tolerance, effort)
