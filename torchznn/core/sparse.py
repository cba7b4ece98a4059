"""Differentiable solves with a sparse matrix that SciPy has factorised."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchznn.core.jacobians import as_real, from_real


class _Solve(torch.autograd.Function):
    """A solve with fixed factors, and its transpose for the gradient."""

    @staticmethod
    def forward(values: Tensor, factors: Any, transpose: bool) -> Tensor:
        parts = as_real(values)
        columns = parts.detach().reshape(len(values), -1).cpu().double().numpy()
        solved = torch.from_numpy(np.ascontiguousarray(factors.solve(columns, "T" if transpose else "N")))
        solved = solved.to(parts).view(parts.shape)
        return from_real(solved, values).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.factors, ctx.transpose = inputs[1:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _Solve.apply(grads[0], ctx.factors, not ctx.transpose), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return _Solve.apply(tangents[0], ctx.factors, ctx.transpose)

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple[Tensor, int]:
        return _Solve.apply(inputs[0].movedim(dims[0], 1), *inputs[1:]), 1


def solve_sparse(factors: Any, values: Tensor) -> Tensor:
    """x with Ax = values along the first dimension, for the `splu` factors of a real A."""
    return _Solve.apply(values, factors, False)
