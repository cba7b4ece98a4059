"""A problem, its error functions and a law, put together: the states that they need, and how those are held."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchznn.zeroing.error_functions.base import ErrorFunction, States
from torchznn.zeroing.laws.law import Law, Moment
from torchznn.zeroing.problems.base import Problem, matrix_shape
from torchznn.zeroing.problems.descent import Descent


class Assembly:
    """All that a route needs to know of a network."""

    def __init__(self, problem: Problem, error_functions: Sequence[ErrorFunction], law: Law) -> None:
        self.problem = problem
        self.law = law
        #: In the order in which they depend on each other; the unknown's own comes last.
        self.error_functions = list(error_functions)
        self.shapes = {
            function.name: function.shape for function in [self.error_functions[-1], *self.error_functions[:-1]]
        }
        self.integrals: dict[str, list[str]] = {}
        for function in self.error_functions[::-1]:
            suffix = "" if function.name == "Y" else f"_{function.name}"
            self.integrals[function.name] = [f"integral{suffix}", f"double_integral{suffix}"][: self.law.order]
            self.shapes.update(dict.fromkeys(self.integrals[function.name], function.error_shape))
        self.matrices = {name: matrix_shape(shape) for name, shape in self.shapes.items()}
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]

    @property
    def has_modes(self) -> bool:
        def defines(function: ErrorFunction) -> bool:
            if isinstance(function, Descent):
                return type(self.problem).modes is not Problem.modes
            return type(function).modes is not ErrorFunction.modes

        return all(map(defines, self.error_functions))

    def moments(self, t: Tensor, dtype: torch.dtype) -> list[Moment]:
        return self.law.moments(t, dtype.to_real(), self.error_functions[-1].error_shape)

    def pack(self, states: States) -> Tensor:
        """All states as one matrix for each member of the batch."""
        if len(self.shapes) == 1:
            return states["Y"]
        return torch.cat([states[name].flatten(-2) for name in self.shapes], -1)[..., None]

    def unpack(self, y: Tensor) -> dict[str, Tensor]:
        if len(self.shapes) == 1:
            return {"Y": y}
        parts = zip(self.matrices.items(), y.split(self._sizes, -2), strict=True)
        return {name: part.reshape(*y.shape[:-2], *shape) for (name, shape), part in parts}
