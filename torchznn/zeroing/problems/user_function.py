"""A user's error function E(t, y): calling it however it is written, and differentiating it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchznn.core.derivatives import difference_rate, exact_jets, has_other_leaves
from torchznn.core.errors import InputError, TorchZNNError
from torchznn.core.guards import is_differentiated
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.linalg import identity
from torchznn.core.modes import in_forward_mode, transforming
from torchznn.core.signals.function import FullPrecision, devices, mode_matters, probe_times
from torchznn.core.tensors import as_tensor, own_dtype
from torchznn.zeroing.problems.base import matrix_shape

_FEW_ROWS = 24


class UserFunction:
    """E(t, y) for one unknown of `shape`, probed at `y`, which the user gave as `start`.

    Attributes:
        error_shape: that of E.
        dtype, device: those in which it worked.
        adaptable: whether its precision follows that of y.
        narrow: whether it holds float32 tensors that refuse a float64 y.
        visible: the arguments that autograd follows: "ty", "y" or "".
    """

    def __init__(self, function: Callable[[Any, Any], Any], shape: tuple[int, ...], y: Tensor, start: Any) -> None:
        self.function, self.shape = function, shape
        self._widen = self._numpy = self._full_time = False
        self._probe(y, start)

    def _probe(self, y: Tensor, start: Any) -> None:
        """Find the dtype and device in which the function works, and what autograd can see of it."""
        failures: list[Exception] = []
        reals = [own_dtype(start) or torch.float64, torch.float32]
        dtypes = (
            [dtype.to_complex() for dtype in reals] if y.is_complex() else [*reals, *(x.to_complex() for x in reals)]
        )
        trials = (
            (time + 0.0137 * width, device, dtype)
            for time, width in probe_times(failures)
            for device in dict.fromkeys([y.device, *devices()])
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
                self.narrow = dtype.to_real() != reals[0]
                self.error_shape = tuple(error.shape)
                self.dtype, self.device = torch.promote_types(dtype, error.dtype), device
                self.adaptable = own_dtype(start) is None and self._follows_state(t, point)
                self._classify(t, point.to(self.dtype))
                self._try_full_time(t, point)
                return
        failure = failures[0]
        if isinstance(failure, TorchZNNError):
            raise failure
        raise InputError(
            f"The error function fails for a time and a y of shape {self.shape}: {failure!r}. "
            "If it is not defined at the default start, give start=."
        ) from failure

    def _try_full_time(self, t: Tensor, y: Tensor) -> None:
        """A float32 unknown gets float64 times, unless the function refuses that mix."""
        narrow = y.to(torch.complex64 if self.dtype.is_complex else torch.float32)[None]
        self._full_time = True
        try:
            with torch.no_grad():
                self.many(t, narrow)
                self.many(t[None], narrow)
        except Exception:
            self._full_time = False

    def _follows_state(self, t: Tensor, y: Tensor) -> bool:
        with contextlib.suppress(Exception):
            return (
                own_dtype(self.function(t.float(), y.to(torch.complex64 if y.is_complex() else torch.float32)))
                != torch.float64
            )
        return False

    def _classify(self, t: Tensor, y: Tensor) -> None:
        """Set `visible`. vmap refuses an argument that autograd cannot follow, and differences check the rest."""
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

    def _call(self, t: Tensor, y: Tensor) -> Tensor:
        with FullPrecision() if self._widen else contextlib.nullcontext():
            # A copy, in case the function works in place.
            time = t if self._full_time else t.to(y.real.dtype)
            arguments = (float(t), y.numpy(force=True).copy()) if self._numpy else (time, y.clone())
            error = self.function(*arguments)
        return error if isinstance(error, Tensor) else as_tensor(error, "The error", finite=False)

    def _call_or_nan(self, t: Tensor, y: Tensor) -> Tensor:
        """Where math raises, torch gives NaN, on which a solver tries a shorter step."""
        try:
            return self._call(t, y)
        except TypeError:
            # NumPy takes a tensor on the host, as it was probed with, and none on a device.
            if y.is_cpu:
                raise
            return self._call_or_nan(t.cpu(), y.cpu()).to(y.device)
        except (ValueError, ArithmeticError) as error:
            if isinstance(error, TorchZNNError):
                raise
            return y.new_full(self.error_shape, math.nan)

    def _around(self, members: Tensor, times: Tensor) -> Tensor:
        """E (S, K, M) at the times of a stencil, and NaN at those outside the function's domain."""
        rows = []
        for time in times:
            try:
                rows.append(self.many(time, members))
            except (ValueError, ArithmeticError):
                rows.append(members.new_full((len(members), math.prod(self.error_shape)), math.nan))
        return torch.stack(rows)

    def many(self, t: Tensor, y: Tensor) -> Tensor:
        """E (K, M) for unknowns (K, ...) at one time, or at times (K,)."""
        y = y.reshape(len(y), *self.shape)
        if "t" in self.visible or (self.visible and not t.ndim):
            errors = torch.vmap(self._call, (0 if t.ndim else None, 0))(t, y)
        else:
            errors = torch.stack([self._call_or_nan(*pair) for pair in zip(t.expand(len(y)), y, strict=True)])
        return errors.to(y.device, y.dtype).reshape(len(y), -1)

    def linearize(self, t: Tensor, y: Tensor, drifting: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """E, its real Jacobian (*batch, M, N) and ∂E/∂t, for unknowns (*batch, r, c) at one time, or at one each."""
        batch, members = y.shape[:-2], y.reshape(-1, y.shape[-2] * y.shape[-1])
        eps = torch.finfo(y.dtype).eps
        drift: Tensor | None = None
        if transforming() or in_forward_mode() or is_differentiated(t):
            error, jacobian, drift = self._transformed(t, members)
        elif self.visible and t.ndim and not (drifting or torch.is_grad_enabled() or members.shape[1] > _FEW_ROWS):
            error, jacobian = self._batched_backward(t, members)
        elif self.visible:
            error, jacobian, drift = self._backward(t, members, drifting)
        else:
            error = self.many(t, members)
            real = as_real(members)
            units = torch.eye(real[0].numel(), dtype=real.dtype, device=y.device).view(-1, *real.shape[1:])
            units = from_real(units, y)

            def moved(steps: Tensor) -> Tensor:
                points = members[:, None] + steps.to(real).view(-1, 1, 1, 1) * units
                return as_real(self.many(t, points.flatten(0, 2))).reshape(*points.shape[:3], -1)

            jacobian = difference_rate(moved, t.new_zeros(1), eps)[0].mT
        if drift is None and not drifting:
            drift = torch.zeros_like(error)
        elif drift is None:
            drift = difference_rate(functools.partial(self._around, members), t[None], eps)[0]
        shape = (*batch, *matrix_shape(self.error_shape))
        return error.reshape(shape), jacobian.reshape(*batch, *jacobian.shape[-2:]), drift.reshape(shape)

    def _transformed(self, t: Tensor, members: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By `torch.func`, which composes with its own transforms and follows the time too."""
        if self.visible != "ty":
            raise InputError(
                "The error function is not pure torch, so it has no derivative by the time and torch.func cannot "
                "transform it. Write it with torch operations."
            )

        def real_error(time: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
            error = self._call(time, from_real(real, members).view(self.shape)).to(members.dtype).reshape(-1)
            return as_real(error), error

        differentiate = torch.func.jacrev(real_error, (0, 1), has_aux=True)
        (drift, jacobian), error = torch.vmap(differentiate)(t.expand(len(members)), as_real(members))
        jacobian = jacobian.reshape(len(members), drift[0].numel(), -1)
        return error, jacobian, from_real(drift.to(jacobian.dtype), members)

    def _batched_backward(self, t: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """For members that each have their own time: one forward pass, and a backward pass mapped over the rows."""
        with torch.inference_mode(False), torch.enable_grad():
            inputs = members.detach().clone().requires_grad_()
            errors = self.many(t.clone(), inputs)
            sums = as_real(errors).flatten(1).sum(0)
            (rows,) = torch.autograd.grad(sums, inputs, identity(len(sums), sums), is_grads_batched=True)
        return errors.detach(), as_real(rows).flatten(2).transpose(0, 1)

    def _backward(self, t: Tensor, members: Tensor, drifting: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """One copy of the unknown for each real entry of E, so that one backward pass gives every row."""
        size, rows = len(members), math.prod(self.error_shape) * (2 if members.is_complex() else 1)
        timed = drifting and "t" in self.visible
        wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # Each entry's copies lie side by side, where operations on single entries are vectorised.
            inputs = [members.T.repeat_interleave(rows, 1).T.requires_grad_()]
            # Copies of the time give ∂E/∂t in the same pass, but repeat the coefficients' work for each row.
            if timed and rows <= _FEW_ROWS:
                inputs.append(t.detach().view(-1, 1).expand(size, rows).clone().view(-1).requires_grad_())
            if t.ndim and len(inputs) == 1:
                errors = torch.vmap(self.many)(t, inputs[0].reshape(size, rows, -1)).flatten(0, 1)
            else:
                errors = self.many(inputs[1] if len(inputs) > 1 else t, inputs[0])
            wanted = wanted and (members.requires_grad or has_other_leaves([errors], inputs))
            picked = as_real(errors).reshape(size, rows, rows).diagonal(dim1=1, dim2=2).sum()
            found = torch.autograd.grad(picked, inputs, create_graph=wanted, materialize_grads=True)
        error = errors[::rows] if wanted else errors.detach()[::rows]
        jacobian = as_real(found[0]).reshape(size, rows, -1)
        if len(found) > 1:
            return error, jacobian, from_real(found[1].to(jacobian.dtype).view(as_real(error).shape), error)
        if not timed:
            return error, jacobian, None
        return error, jacobian, exact_jets(lambda times: [self.many(times, members.clone())], t.expand(size))[0][1]
