"""A network's own field on all nodes of a window of panels."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.ode.collocation.accuracy import Tolerance, real_size
from torchznn.core.ode.collocation.affine import DIRECT_SIZE, MOST_DIRECT_SIZE, LinearMap, solve_affine
from torchznn.core.ode.collocation.basis import Basis
from torchznn.core.ode.collocation.dense import LinearSolver
from torchznn.core.ode.collocation.iteration import first_guess
from torchznn.core.ode.collocation.nonlinear import dense_window, solve_nonlinear
from torchznn.core.ode.collocation.panels import Panels, Piecewise, upload
from torchznn.core.ode.collocation.structured import ModalSolver, ProjectedSolver, scalar_solver
from torchznn.core.ode.collocation.windows import Attempt, window_for
from torchznn.core.ode.flow import Segment, map_frame
from torchznn.zeroing.assembly import Assembly
from torchznn.zeroing.error_functions.base import ErrorFunction, Modes
from torchznn.zeroing.error_functions.coefficients import Coefficients
from torchznn.zeroing.laws.law import Drive
from torchznn.zeroing.routes.rank_check import Volumes, volumes
from torchznn.zeroing.routes.vector_field import NetworkFlow, NetworkFrame

# About this many copies of the coefficients and the states at the nodes are alive at once.
_COPIES = 6
# With this many gains or problems, each of which has its own matrix, only so few unknowns are solved directly.
_MANY_OPERATORS, _DIRECT_SIZE_OF_MANY = 8, 8


def is_blockwise_affine(assembly: Assembly) -> bool:
    """Whether each state's rate is a sum of matrix products in that state, given the states before it."""
    law = assembly.law
    return law.linear and law.order == 0 and not law.adaptive and all(f.affine for f in assembly.error_functions)


class NetworkPanels:
    """The `PanelSolver` of a network within one segment. `seen` holds the volumes at the nodes of its last attempt."""

    seen: Volumes

    def __init__(self, flow: NetworkFlow, segment: Segment, tolerance: Tolerance) -> None:
        self.flow, self.assembly, self.segment, self.tolerance = flow, flow.assembly, segment, tolerance
        self.blockwise = is_blockwise_affine(flow.assembly)
        self.operators = math.prod(np.broadcast_shapes(flow.problem.batch_shape, flow.law.batch_shape()))

    def window(self, y: Tensor, basis: Basis) -> int:
        """How many panels to solve together."""
        if not self.blockwise:
            return dense_window(y, self.flow.batch_dims, basis)
        coupled = min(real_size(y, self.flow.batch_dims), DIRECT_SIZE)
        arrays = _COPIES * basis.degree * (self.assembly.problem.size + y.numel())
        return window_for(arrays + self.operators * (basis.degree * coupled) ** 2)

    def __call__(self, panels: Panels, start: Tensor, guess: Piecewise | None) -> Attempt:
        times = panels.times.clip(self.segment.first, self.segment.last)
        c = self.flow.coefficients(upload(times, start))
        frame = self.flow.frame_of(c)
        self.seen = volumes(c, times)
        if self.blockwise:
            return self._block_by_block(panels, c, frame, start, guess)

        def rate(y: Tensor) -> Tensor:
            return self._held(panels.by_panel(self.flow.rate(frame, y.flatten(0, 1))))

        affine = self.assembly.law.affine and all(f.affine and not f.nested for f in self.assembly.error_functions)
        return solve_nonlinear(panels, rate, start, guess, self.tolerance, affine)

    def _held(self, part: Tensor) -> Tensor:
        """Zero for the members that have failed, so that they stand still."""
        return part if self.flow.frozen is None else torch.where(self.flow.frozen[..., None, None], 0, part)

    def _block_by_block(
        self, panels: Panels, c: Coefficients, frame: NetworkFrame, start: Tensor, guess: Piecewise | None
    ) -> Attempt:
        functions, starts = self.assembly.error_functions, self.assembly.unpack(start)
        gain: Any = frame.moment.gain
        values: dict[str, Tensor] = {}
        states: dict[str, Tensor] = {}
        rates: dict[str, Tensor] = {}
        solved = len(panels)
        for function, own in zip(functions, frame.prepared, strict=True):
            name, first = function.name, starts[function.name]
            rest = first.new_zeros(1, *[1] * self.flow.batch_dims, *first.shape[-2:])
            drive = Drive(self.assembly.law, function.felt(frame.moment))
            forcing = self._held(panels.by_panel(function.rate(own, {**states, name: rest}, rates, drive)))
            linear = function.linear_part(c, own, states, rates, gain).map(panels.by_panel).map(self._held)
            rough = None
            if solver := self._rough_solver(function, panels, c, own, panels.by_panel(gain), linear, first):
                rough = solver, self.assembly.unpack(first_guess(panels, start.detach(), guess))[name]
            values[name], own_solved = solve_affine(panels, linear, forcing, first, self.tolerance, rough)
            solved = min(solved, own_solved)
            if function is not functions[-1]:
                states[name] = values[name][:, 1:].flatten(0, 1)
                rates[name] = panels.slopes(values[name]).flatten(0, 1)
        return Attempt(self.assembly.pack(values), solved)

    @torch.no_grad()
    def _rough_solver(
        self,
        function: ErrorFunction,
        panels: Panels,
        c: Coefficients,
        frame: Any,
        gain: Tensor,
        linear: LinearMap,
        like: Tensor,
    ) -> LinearSolver | None:
        """A solver to iterate with, from the stiff part of the rate; None where the direct solve is better."""
        direct_size = DIRECT_SIZE if self.operators < _MANY_OPERATORS else _DIRECT_SIZE_OF_MANY
        if linear.coupled_size(like.shape) <= direct_size or not function.has_modes:
            return None
        decay = self._held(-gain.detach())
        if (projectors := function.projectors(c)) is not None:
            if projectors.left is None and projectors.right is None:
                return scalar_solver(panels, decay, like)
            left, right = map_frame(projectors, lambda side: panels.by_panel(side.detach()))
            return ProjectedSolver(panels, decay, left, right, like)
        middle = int(abs(panels.basis.nodes - 0.5).argmin())
        modes = function.modes(map_frame(frame, lambda part: panels.by_panel(part.detach())[:, middle]))
        if not isinstance(modes, Modes):
            return None
        return ModalSolver(panels, decay[:, middle] * modes.rates, modes.left, modes.right)


def is_small_or_structured(assembly: Assembly, y: Tensor, head: Coefficients, limit: int = MOST_DIRECT_SIZE) -> bool:
    """Whether no more than `limit` unknowns would have to be solved for directly."""
    if real_size(y, y.ndim - 2) <= limit:
        return True
    if not (is_blockwise_affine(assembly) and assembly.has_modes):
        return False
    function = assembly.error_functions[-1]
    return function.zeroing or isinstance(function.modes(function.prepare(head)), Modes)
