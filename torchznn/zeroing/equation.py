"""Any problem, from its error function alone."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchznn.core.derivatives import difference_rate, exact_jets, has_other_leaves
from torchznn.core.errors import InputError, TorchZNNError
from torchznn.core.functions import FullPrecision, mode_matters, probe_times
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.linalg import Factor
from torchznn.core.signals import Constant, signals_called
from torchznn.core.tensors import as_tensor, count, own_dtype
from torchznn.zeroing.coefficients import Coefficients
from torchznn.zeroing.laws import Drive
from torchznn.zeroing.problem import Problem, matrix_shape
from torchznn.zeroing.stages import Stage, States

MAX_UNKNOWNS = 4096
_FEW_ROWS = 24


def _each_member(t: Tensor, y: Tensor) -> Tensor:
    """The time of each unknown in `y`, flattened, for one time or for times (T,) along its first dimension."""
    return t.view((*t.shape, *[1] * (y.ndim - 2 - t.ndim))).expand(y.shape[:-2]).reshape(-1)


def _balanced(jacobian: Tensor) -> Tensor:
    """With rows and columns of one size, so that units do not pass for a loss of rank."""
    for dim in (-1, -2):
        size = jacobian.abs().amax(dim, keepdim=True)
        jacobian = jacobian / size.where(size > 0, 1)
    return jacobian


class _Implicit(Stage):
    """y' = J†(law − ∂E/∂t), with J = ∂E/∂y over real and imaginary parts."""

    is_residual = branches = True

    def __init__(self, problem: "Equation") -> None:
        super().__init__(problem.shape, problem.error_shape)
        self.problem = problem
        self.rank: Tensor | None = None
        self.regular = False

    def check(self, c: Coefficients, states: States) -> None:
        with torch.no_grad():
            y = states["Y"][0]
            error, jacobian, drift = self.problem.linearize(c.t[0], y)
            if not (error.isfinite().all() and drift.isfinite().all()):
                raise InputError(f"The error function or its derivative is not finite at the start, t = {c.t[0]:.6g}.")
            # Differences leave noise that would pass for rank.
            eps = 0.0 if self.problem.visible else 1e-11
            factor = Factor(_balanced(jacobian), eps=eps)
            if not factor.full:
                nudge = (
                    torch.arange(1, y.shape[-2] * y.shape[-1] + 1, device=y.device).square().sin().view(y.shape[-2:])
                )
                nearby = self.problem.linearize(c.t[0], y + 1e-2 * (1 + y.abs()) * nudge.to(y))[1]
                if (Factor(_balanced(nearby), eps=eps).rank > factor.rank).any() or not factor.rank.all():
                    raise InputError(
                        f"The Jacobian of the error function is singular at the start, t = {c.t[0]:.6g}, so the law "
                        "does not say where to go. Give another y0."
                    )
        self.rank = factor.rank.max() if (factor.rank == factor.rank.max()).all() else None
        self.regular = factor.full and jacobian.shape[-2] <= jacobian.shape[-1]

    def error(self, c: Coefficients, states: States) -> Tensor:
        return self.problem.mismatch(c, states["Y"])

    def jacobian(self, c: Coefficients, y: Tensor) -> tuple[Tensor, Tensor]:
        if "t" in self.problem.visible:
            return self.problem.linearize(_each_member(c.t, y), y, drifting=False)[:2]
        errors, jacobians, _ = zip(
            *(self.problem.linearize(t, x, False) for t, x in zip(c.t, y, strict=True)), strict=True
        )
        return torch.stack(errors), torch.stack(jacobians)

    def prepare(self, c: Coefficients) -> tuple[Tensor | None, ...]:
        return (c.t,)

    def rate(self, frame: Any, states: States, rates: States, drive: Drive) -> Tensor:
        y = states["Y"]
        error, jacobian, drift = self.problem.linearize(frame[0], y)
        push = as_real(drive(error) - drift).reshape(*jacobian.shape[:-1], 1)
        if self.regular and jacobian.shape[-2] == jacobian.shape[-1]:
            rate, drive.jacobian = torch.linalg.solve_ex(jacobian, push).result, jacobian
        else:
            rate = Factor(jacobian, self.rank).pinv @ push
        return from_real(rate.reshape(as_real(y).shape), y)

    def invertible(self, c: Coefficients, states: States) -> bool:
        return self.regular


class Equation(Problem):
    """E(t, y) = 0 for any differentiable function. Its residual is ‖E‖.

    `tz.ZNN` follows the branch of solutions that the start leads to. The derivatives are exact where the function
    is pure torch, and come from differences where it uses math or NumPy.

    Args:
        function: E(t, y), for a 0-dim time and one unknown; batches of starts and gains are mapped over it.
            E may have any shape. If it has more entries than y and no exact zero, ZNN lags the least-squares fit.
        shape: of y, with at most 4,096 entries.
        start: the default start; the identity for a square matrix, and ones otherwise.
        solution: a function of time that `solution` calls, if you know the answer.

    >>> root = tz.Equation(lambda t, x: x**2 - (4 + t), shape=(1,))
    >>> round(tz.solve(tz.ZNN(root), None, [0.0, 5.0]).y[-1].item(), 6)
    3.0
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        shape: Sequence[int] | int,
        start: Any = None,
        solution: Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__()
        if not callable(function):
            raise InputError(f"Equation takes a function E(t, y); got {function!r:.80}.")
        self.function, self._solution = function, solution
        self.shape = tuple(count(size, "Each size in shape") for size in ([shape] if isinstance(shape, int) else shape))
        if math.prod(self.shape) > MAX_UNKNOWNS:
            raise InputError(
                f"Equation forms a dense Jacobian and takes at most {MAX_UNKNOWNS:,} unknowns; shape {self.shape} has "
                f"{math.prod(self.shape):,}. MatrixEquation, Sylvester and the other ready-made problems have no limit."
            )
        if start is None:
            square = len(self.shape) == 2 and self.shape[0] == self.shape[1]
            start = (torch.eye(self.shape[0], device="cpu") if square else torch.ones(self.shape, device="cpu")).long()
        self._widen = self._numpy = False
        with signals_called() as self.inner:
            self._probe(self.as_state(as_tensor(start, "start"), "start").reshape(-1, *self.shape)[0], start)

    def _probe(self, y: Tensor, start: Any) -> None:
        """Find the dtype and device in which the function works, and what autograd can see of it."""
        failures: list[Exception] = []
        devices = [y.device, *([torch.device("cuda")] if torch.cuda.is_available() else [])]
        reals = [own_dtype(start) or torch.float64, torch.float32]
        dtypes = (
            [dtype.to_complex() for dtype in reals] if y.is_complex() else [*reals, *(x.to_complex() for x in reals)]
        )
        trials = (
            (time + 0.0137 * width, device, dtype)
            for time, width in probe_times(failures)
            for device in devices
            for dtype in dtypes
        )
        for time, device, dtype in trials:
            t, point = torch.tensor(time, dtype=torch.float64, device=device), y.to(device, dtype) * 1.0123
            for self._widen, self._numpy in ((dtype.to_real() == torch.float64, False), (False, False), (False, True)):
                try:
                    error = self._call(t, point)
                except Exception as raised:
                    failures.append(raised)
                    continue
                if self._widen:
                    self._widen, needed = False, True
                    with contextlib.suppress(Exception):
                        needed = mode_matters(functools.partial(self._call, t, point))
                    self._widen = needed
                # It holds float32 tensors that refuse a float64 unknown.
                self._narrow = dtype.to_real() != reals[0]
                self.error_shape = tuple(error.shape)
                value = as_tensor(start, "start").to(device, torch.promote_types(dtype, error.dtype))
                self.default_start = Constant(value, "start")
                self.default_start._adaptable = own_dtype(start) is None and self._follows_state(t, point)
                self._classify(t, point.to(value.dtype))
                return
        failure = failures[0]
        if isinstance(failure, TorchZNNError):
            raise failure
        raise InputError(
            f"The error function fails for a time and a y of shape {self.shape}: {failure!r}. "
            "If it is not defined at the default start, give start=."
        ) from failure

    def _follows_state(self, t: Tensor, y: Tensor) -> bool:
        with contextlib.suppress(Exception):
            return (
                own_dtype(self.function(t.float(), y.to(torch.complex64 if y.is_complex() else torch.float32)))
                != torch.float64
            )
        return False

    def _classify(self, t: Tensor, y: Tensor) -> None:
        """`visible` holds the arguments that autograd follows: "ty", "y" or none. vmap refuses the others."""
        y = y.reshape(matrix_shape(self.shape))
        with torch.no_grad():
            self.visible = ""
            rough = self.linearize(t, y)
            for self.visible in ("ty", "y"):
                with contextlib.suppress(Exception):
                    exact = self.linearize(t, y)
                    scale = sum(part.abs().nan_to_num().max() for part in rough)
                    gap = max((a - b).abs().nan_to_num().max() for a, b in zip(exact, rough, strict=True))
                    if gap <= torch.finfo(y.dtype).eps ** 0.3 * scale:
                        return
            self.visible = ""

    @property
    def constant(self) -> bool:
        return False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * math.prod(self.error_shape)

    def placement(self, *others: Any) -> tuple[torch.dtype, torch.device]:
        dtype, device = super().placement(self.default_start, *others)
        if self._narrow and self.default_start.dtype == torch.float32:
            dtype = torch.complex64 if dtype.is_complex else torch.float32
        return dtype, device

    def _call(self, t: Tensor, y: Tensor) -> Tensor:
        with FullPrecision() if self._widen else contextlib.nullcontext():
            # A copy, in case the function works in place.
            arguments = (float(t), y.numpy(force=True).copy()) if self._numpy else (t.to(y.real.dtype), y.clone())
            error = self.function(*arguments)
        return error if isinstance(error, Tensor) else as_tensor(error, "The error", finite=False)

    def _call_or_nan(self, t: Tensor, y: Tensor) -> Tensor:
        """Where math raises, torch gives NaN, on which a solver tries a shorter step."""
        try:
            return self._call(t, y)
        except (ValueError, ArithmeticError) as error:
            if isinstance(error, TorchZNNError):
                raise
            return y.new_full(self.error_shape, math.nan)

    def _around(self, members: Tensor, times: Tensor) -> Tensor:
        """E (S, K, M) at the times of a stencil, and NaN at those outside the function's domain."""
        rows = []
        for time in times:
            try:
                rows.append(self._many(time, members))
            except (ValueError, ArithmeticError):
                rows.append(members.new_full((len(members), math.prod(self.error_shape)), math.nan))
        return torch.stack(rows)

    def _many(self, t: Tensor, y: Tensor) -> Tensor:
        """E (K, M) for unknowns (K, ...) at one time, or at times (K,)."""
        y = y.reshape(len(y), *self.shape)
        if "t" in self.visible or (self.visible and not t.ndim):
            errors = torch.vmap(self._call, (0 if t.ndim else None, 0))(t, y)
        else:
            errors = torch.stack([self._call_or_nan(*pair) for pair in zip(t.expand(len(y)), y, strict=True)])
        return errors.to(y.dtype).reshape(len(y), -1)

    def mismatch(self, c: Coefficients, y: Tensor) -> Tensor:
        t = _each_member(c.t, y)
        return self._many(t, y.reshape(len(t), -1)).view(*y.shape[:-2], *matrix_shape(self.error_shape))

    def linearize(self, t: Tensor, y: Tensor, drifting: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """E, its real Jacobian (*batch, M, N) and ∂E/∂t, for unknowns (*batch, r, c) at one time, or at one each."""
        batch, members = y.shape[:-2], y.reshape(-1, y.shape[-2] * y.shape[-1])
        eps = torch.finfo(y.dtype).eps
        drift: Tensor | None = None
        if self.visible:
            error, jacobian, drift = self._backward(t, members, drifting)
        else:
            error = self._many(t, members)
            real = as_real(members)
            units = torch.eye(real[0].numel(), dtype=real.dtype, device=y.device).view(-1, *real.shape[1:])
            units = from_real(units, y)

            def moved(steps: Tensor) -> Tensor:
                points = members[:, None] + steps.to(real).view(-1, 1, 1, 1) * units
                return as_real(self._many(t, points.flatten(0, 2))).reshape(*points.shape[:3], -1)

            jacobian = difference_rate(moved, t.new_zeros(1), eps)[0].mT
        if drift is None and not drifting:
            drift = torch.zeros_like(error)
        elif drift is None:
            drift = difference_rate(functools.partial(self._around, members), t[None], eps)[0]
        shape = (*batch, *matrix_shape(self.error_shape))
        return error.reshape(shape), jacobian.reshape(*batch, *jacobian.shape[-2:]), drift.reshape(shape)

    def _backward(self, t: Tensor, members: Tensor, drifting: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """One copy of the unknown for each real entry of E, so that one backward pass gives every row."""
        size, rows = len(members), math.prod(self.error_shape) * (2 if members.is_complex() else 1)
        timed = drifting and "t" in self.visible
        wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [members[:, None].expand(-1, rows, -1).clone().flatten(0, 1).requires_grad_()]
            # Copies of the time give ∂E/∂t in the same pass, but repeat the coefficients' work for each row.
            if timed and rows <= _FEW_ROWS:
                inputs.append(t.detach().view(-1, 1).expand(size, rows).clone().view(-1).requires_grad_())
            if t.ndim and len(inputs) == 1:
                errors = torch.vmap(self._many)(t, inputs[0].view(size, rows, -1)).flatten(0, 1)
            else:
                errors = self._many(inputs[1] if len(inputs) > 1 else t, inputs[0])
            wanted = wanted and (members.requires_grad or has_other_leaves([errors], inputs))
            picked = as_real(errors).reshape(size, rows, rows).diagonal(dim1=1, dim2=2).sum()
            found = torch.autograd.grad(picked, inputs, create_graph=wanted, materialize_grads=True)
        error = errors[::rows] if wanted else errors.detach()[::rows]
        jacobian = as_real(found[0]).reshape(size, rows, -1)
        if len(found) > 1:
            return error, jacobian, from_real(found[1].to(jacobian.dtype).view(as_real(error).shape), error)
        if not timed:
            return error, jacobian, None
        return error, jacobian, exact_jets(lambda times: [self._many(times, members.clone())], t.expand(size))[0][1]

    def zeroing_stage(self) -> Stage:
        return _Implicit(self)

    def gradient(self, c: Coefficients, y: Tensor) -> Tensor:
        if c.t.ndim:
            return torch.stack([self.gradient(Coefficients(t, {}), row) for t, row in zip(c.t, y, strict=True)])
        error, jacobian, _ = self.linearize(c.t, y, drifting=False)
        pulled = as_real(error).reshape(*jacobian.shape[:-2], 1, -1) @ jacobian
        return from_real(pulled.reshape(as_real(y).shape), y)

    def direct(self, c: Coefficients) -> Tensor:
        if self._solution is None:
            raise InputError("An Equation has no direct solution of its own; give it one with solution=lambda t: ...")
        return torch.stack([self.as_state(as_tensor(self._solution(t), "solution"), "solution") for t in c.t])

    def start(self, c: Coefficients, like: Tensor) -> Tensor:
        return self.as_state(self.default_start.value.to(like), "start")
