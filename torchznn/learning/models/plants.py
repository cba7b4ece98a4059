"""Plants whose differential equation is known, the paper's two, and training data drawn from them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchdiffeq._impl.odeint import SOLVERS

from torchznn.core import tensors
from torchznn.core.errors import InputError
from torchznn.core.ode.adaptive import integrate
from torchznn.core.ode.flow import Flow, Settings
from torchznn.core.ode.solve import TOLERANCES
from torchznn.learning.models.stepper import Stepper

# A sample that needs more equal steps than this goes to the adaptive driver, which also knows poles and stiffness.
_MAX_SUBSTEPS = 40


class Plant(Stepper):
    """A known plant dy/dt = field(y, u), sampled every `dt` with the input held from one sample to the next.

    It stands wherever a learned model does. Each step is integrated to the tolerances of `tz.solve`.

    Args:
        field: a function or a module from y (..., ny) and u (..., nu) to dy/dt (..., ny), in torch operations.
        outputs: ny.
        inputs: nu, which may be 0.
        dt: the time between samples.
        box: (low, high), each with ny + nu entries: the states and inputs that `sample` draws from.
        angles: the indices of the inputs that are angles.

    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.5)
    >>> y = plant.simulate([[0.0]], [[1.0], [1.0], [1.0]])
    >>> math.isclose(y[2], 1 - math.exp(-1), rel_tol=1e-8)
    True
    """

    def __init__(
        self,
        field: Callable[[Tensor, Tensor], Tensor],
        outputs: int,
        inputs: int,
        dt: float,
        box: Any = None,
        angles: Sequence[int] = (),
    ) -> None:
        super().__init__(outputs, inputs, dt)
        if not callable(field):
            raise InputError(f"A plant's field must be a function (y, u) -> dy/dt; got {field!r:.80}.")
        self.field, self.angles = field, tuple(angles)
        self.box: list[list[float]] | None = None
        if box is not None:
            edges = tensors.as_tensor(box, "box", torch.float64, real=True)
            if edges.shape != (2, self.outputs + self.inputs) or (edges[0] > edges[1]).any():
                raise InputError(
                    f"box must be (low, high), each with {self.outputs + self.inputs} entries (the outputs, then the "
                    f"inputs) and low ≤ high; got {box!r:.80}."
                )
            self.box = edges.tolist()

    def extra_repr(self) -> str:
        return f"outputs={self.outputs}, inputs={self.inputs}, dt={self.dt:g}"

    def advance(self, y: Tensor, u: Tensor) -> Tensor:
        # The leading dimension makes a field that reads y[0] for y[..., 0] fail, where it could mix up the batch.
        start, held = y[None, ..., -1, :], u[None, ..., -1, :]
        slope, substeps = self._checked_field(start, held), 1
        while substeps <= _MAX_SUBSTEPS:
            end, excess = self._equal_steps(start, held, slope, substeps)
            if excess <= 1:
                return end[0]
            substeps = math.ceil(substeps * (1.2 * excess**0.2 if excess < 1e5 else 8))
        return self._adaptive(start, held)[0]

    def _checked_field(self, y: Tensor, u: Tensor) -> Tensor:
        advice = (
            f"It gets y (..., {self.outputs}) and u (..., {self.inputs}) with batch dimensions in front: read them as "
            "y[..., 0], use torch operations, and return torch.stack([...], -1)."
        )
        try:
            slope = self.field(y, u)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"The plant's field fails: {str(error).rstrip('.'):.200}. {advice}") from error
        if not isinstance(slope, Tensor) or slope.shape != y.shape:
            got = f"shape {tuple(slope.shape)}" if isinstance(slope, Tensor) else f"a {type(slope).__name__}"
            raise InputError(f"The plant's field returns {got} for y of shape {tuple(y.shape)}. {advice}")
        if torch.is_grad_enabled() and y.requires_grad and u.requires_grad and not slope.requires_grad:
            raise InputError(f"The plant's field has no derivative, as its result is cut off from y and u. {advice}")
        return slope.to(y.dtype)

    def _equal_steps(self, y: Tensor, u: Tensor, slope: Tensor, substeps: int) -> tuple[Tensor, float]:
        """Dormand–Prince steps, and their largest error as a share of the tolerance.

        One or two suit most samples, for which starting an adaptive solver would cost many times more.
        """
        (rtol, atol), h = TOLERANCES[y.dtype], self.dt / substeps
        *stages, error_weights = _tableau()
        errors = []
        for _ in range(substeps):
            start, slopes = y, [slope]
            for weights in stages:
                y = _combine(start, slopes, weights, h)
                slopes.append(slope := self.field(y, u).to(y.dtype))
            with torch.no_grad():
                error = _combine(torch.zeros_like(y), slopes, error_weights, h)
                errors.append(error.abs() / (atol + rtol * torch.maximum(start.abs(), y.abs())))
        return y, float(torch.stack(errors).max())

    def _adaptive(self, y: Tensor, u: Tensor) -> Tensor:
        flow = Flow(lambda _, state: self.field(state, u).to(y.dtype), y.ndim - 1)
        t = torch.tensor([0.0, self.dt], dtype=torch.float64, device=y.device)
        return integrate(flow, y, t, Settings("auto", *TOLERANCES[y.dtype]))[0][-1]

    def sample(self, count: int, steps: int = 1, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Short records for training, integrated by torchdiffeq: y (steps + 1, count, ny), u (steps + 1, count, nu).

        Args:
            count: the number of records. Their starts and their inputs are uniform in `box`.
            steps: the steps in each record.
            seed: it fixes the draw.
        """
        if self.box is None:
            raise InputError("Drawing data needs the plant's box: give Plant(..., box=(low, high)).")
        dtype, device = self.placement()
        low, high = torch.tensor(self.box, dtype=dtype, device="cpu")
        shape = (tensors.count(steps, "steps") + 1, tensors.count(count, "count"), len(low))
        generator = torch.Generator().manual_seed(tensors.count(seed, "seed", 0))
        points = (low + (high - low) * torch.rand(shape, generator=generator, dtype=dtype, device="cpu")).to(device)
        y, u = [points[0, :, : self.outputs]], points[..., self.outputs :].contiguous()
        with torch.no_grad():
            self._checked_field(y[0][None], u[:1])
            for held in u[:-1]:
                y.append(self._adaptive(y[-1], held))
        return torch.stack(y), u


@functools.cache
def _tableau() -> list[list[float]]:
    tableau = SOLVERS["dopri5"].tableau
    return [row.tolist() for row in (*tableau.beta, tableau.c_error)]


def _combine(y: Tensor, slopes: Sequence[Tensor], weights: Sequence[float], h: float) -> Tensor:
    for slope, weight in zip(slopes, weights, strict=True):
        if weight:
            y = torch.add(y, slope, alpha=weight * h)
    return y


class Pendulum(Plant):
    """θ'' = −(g/l)·sin θ + u, with outputs (θ, θ') and the box |θ| ≤ π/2, |θ'| ≤ 2.

    Args:
        dt: the time between samples.
        gravity: g/l.
        torque: the size of the box for the input u. With 0 the pendulum has no input, as in the paper.

    >>> from torchznn.learning.models.plants import Pendulum
    >>> y, u = Pendulum(dt=0.1).sample(400)
    >>> y.shape, u.shape
    (torch.Size([2, 400, 2]), torch.Size([2, 400, 0]))
    """

    def __init__(self, dt: float, gravity: float = 9.81, torque: float = 0.0) -> None:
        high = [math.pi / 2, 2.0, *([torque] if tensors.positive(torque, "torque", zero=True) else [])]
        field = functools.partial(_pendulum, gravity=tensors.positive(gravity, "gravity"))
        super().__init__(field, 2, len(high) - 2, dt, box=([-edge for edge in high], high))


def _pendulum(y: Tensor, u: Tensor, gravity: float) -> Tensor:
    return torch.stack([y[..., 1], u.sum(-1) - gravity * y[..., 0].sin()], -1)


class OrbitTransfer(Plant):
    """A rocket between the orbits of Earth and Mars, with outputs (m, r, w, v) and the thrust angle θ as its input.

    m' = −0.0749, r' = w, w' = v²/r − 1/r² + T·sin θ / m and v' = −w·v/r + T·cos θ / m, with T = 0.1405. The box
    holds the transfer from (1, 1, 0, 1), and one unit of time is 58.2 days.

    Args:
        dt: the time between samples.

    >>> from torchznn.learning.models.plants import OrbitTransfer
    >>> round(OrbitTransfer(dt=0.1).simulate([1, 1, 0, 1], [0.4, 0.4])[1, 0].item(), 5)
    0.99251
    """

    def __init__(self, dt: float) -> None:
        box = ([0.7, 0.9, -0.15, 0.65, 0.0], [1.05, 1.7, 0.45, 1.2, 2 * math.pi])
        super().__init__(_orbit_transfer, 4, 1, dt, box=box, angles=[0])


def _orbit_transfer(y: Tensor, u: Tensor) -> Tensor:
    m, r, w, v = y.unbind(-1)
    angle, thrust = u[..., 0], 0.1405 / m
    radial = (v * v - 1 / r) / r + thrust * angle.sin()
    return torch.stack([torch.full_like(m, -0.0749), w, radial, thrust * angle.cos() - w * v / r], -1)
