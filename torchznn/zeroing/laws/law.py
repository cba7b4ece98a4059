"""The law that a network imposes on its error: E' = −γF(E) − μ∫E − ν∬E + noise."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError
from torchznn.core.jacobians import as_real, from_real
from torchznn.core.linalg import frobenius
from torchznn.core.modes import is_pure, transforming
from torchznn.core.ode.flow import Settings, by_time
from torchznn.core.signals.base import Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, broadcast_batches, cast, keep
from torchznn.zeroing.laws.activations import Activation, Linear
from torchznn.zeroing.laws.inspection import draws_random_numbers


class Moment(NamedTuple):
    """What a law needs at one time. `gain` is (*batch, 1, 1), or None if it depends on the error."""

    t: Tensor
    gain: Tensor | None
    noise: Tensor | None

    def aligned(self, batch_dims: int) -> "Moment":
        """A moment of many times, shaped to broadcast with errors (T, *batch, r, c)."""

        def pad(part: Tensor | None) -> Tensor | None:
            return None if part is None else part.view(len(part), *[1] * (batch_dims + 3 - part.ndim), *part.shape[1:])

        return Moment(self.t, pad(self.gain), pad(self.noise))


def _takes_norm(gain: Any) -> bool:
    if not callable(gain) or isinstance(gain, Signal):
        return False
    try:
        parameters = inspect.signature(gain.forward if isinstance(gain, nn.Module) else gain).parameters.values()
    except ValueError:
        return False
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) >= 2


def require_gain(value: Tensor, name: str, *, zero: bool, t: Tensor | None = None) -> None:
    if is_pure() or (not value.ndim and 0 < value.item() < math.inf):
        return
    good = value.isfinite() & (value >= 0 if zero else value > 0)
    if not good.all():
        index = tuple((~good).nonzero()[0].tolist())
        when = "" if t is None else f" at t = {t[index[0]] if t.ndim else t:.6g}"
        raise InputError(
            f"{name} must be positive and finite, or the error would not decay; got {value[index]:g}{when}."
        )


def _as_noise(noise: Any) -> Signal | None:
    if noise is None:
        return None
    function = getattr(noise, "function", None) if isinstance(noise, Signal) else noise
    if callable(function) and draws_random_numbers(
        lambda time: as_tensor(function(torch.tensor(time, dtype=torch.float64)), "noise", finite=False)
    ):
        raise InputError(
            "noise draws new random numbers at every call, so it is no function of time and no solver can follow it. "
            "Use tz.RandomNoise(shape, std=..., bandwidth=..., seed=...), or tz.Sampled on numbers drawn beforehand."
        )
    return as_signal(noise, "noise")


class Law(nn.Module):
    """E' = −γ F(E) − μ ∫E − ν ∬E + noise(t). Every network takes these arguments, or a whole `law` from `tz.laws`.

    Args:
        gain: γ. A positive number; a tensor (*batch) of them, which may be an `nn.Parameter`; a signal γ(t);
            or a function γ(t, norm) of the time and of the error's Frobenius norm (*batch).
        activation: F, any elementwise function; linear by default. See `tz.activations`.
        integral_gain: μ, which removes a constant disturbance.
        double_integral_gain: ν, which removes a ramp. The linear law is stable only if γμ > ν.
        noise: a signal that broadcasts to the shape of E.

    >>> law = tz.Law(gain=2.0, activation=tz.activations.Power(3))
    >>> law.drive(0.0, torch.float32)(torch.tensor([[2.0]]))
    tensor([[-16.]])
    """

    gain: Any
    integral_gain: Tensor
    double_integral_gain: Tensor

    def __init__(
        self,
        gain: Any = 10.0,
        activation: Callable[[Tensor], Tensor] | None = None,
        integral_gain: Any = 0.0,
        double_integral_gain: Any = 0.0,
        noise: Any = None,
    ) -> None:
        super().__init__()
        self.adaptive = _takes_norm(gain)
        if not self.adaptive:
            signal = as_signal(gain, "gain")
            gain = signal if not signal.constant else signal(0.0) if isinstance(gain, str | list | Signal) else gain
        self.steady = not callable(gain)
        if self.steady:
            keep(self, "gain", as_tensor(gain, "gain", real=True))
        else:
            self.gain = gain
        keep(self, "integral_gain", as_tensor(integral_gain, "integral_gain", real=True))
        keep(self, "double_integral_gain", as_tensor(double_integral_gain, "double_integral_gain", real=True))
        #: How many states the law has, each shaped like E. Here they are its integrals.
        self.order = self._order()
        self.state_names: tuple[str, ...] = ("integral", "double_integral")[: self.order]
        self.noise = _as_noise(noise)
        self.activation = Linear() if activation is None else activation
        self.linear = type(self.activation) is Linear
        #: Whether each entry follows the same law on its own, so that errors of any shape will do.
        self.elementwise = not self.adaptive
        #: Whether the rates are affine in the error and the law's states.
        self.affine = self.linear and not self.adaptive
        #: Whether F has an infinite slope at 0, as the finite-time activations have.
        self.steep = not self.linear and self._probe_activation()
        self.check()

    @property
    def pure(self) -> bool:
        """Whether the law is E' = −γF(E) alone, so that an entry which has reached zero stays there."""
        return self.order == 0 and self.noise is None

    @property
    def proportional(self) -> bool:
        """Whether the law is E' = −γ(t)E."""
        return self.pure and self.linear and not self.adaptive

    @property
    def timed(self) -> bool:
        """Whether it depends on time in other ways than through its signals."""
        return self.adaptive

    @property
    def activates(self) -> bool:
        """Whether all that is nonlinear in the law is one term −γF(E), with F as `activate` gives it."""
        return True

    @property
    def kinks_at_zero(self) -> bool:
        """Whether the law is steep where E is zero, and affine in its own states."""
        return self.steep

    @property
    def shares_constants(self) -> bool:
        """Whether the members of a batch differ at most in their gain and their noise."""
        return self.integral_gain.ndim == self.double_integral_gain.ndim == 0

    def copy(self) -> Self:
        """A law that shares this one's parameters, and whose attributes can be replaced."""
        law = copy.copy(self)
        law._modules, law._buffers, law._parameters = dict(law._modules), dict(law._buffers), dict(law._parameters)
        return law

    def with_noise(self, noise: Any) -> Self:
        law = self.copy()
        law.noise = _as_noise(noise)
        return law

    def with_gain(self, gain: Tensor) -> Self:
        if not self.steady:
            raise InputError("Its gain is not a number.")
        law = self.copy()
        del law.gain
        keep(law, "gain", gain)
        return law

    def on(self, error_shape: tuple[int, ...], like: Tensor, noise: Any = None) -> Self:
        """A copy for one network's error, with this `noise` if any is given."""
        law = self.copy() if noise is None else self.with_noise(noise)
        law.fit(error_shape, like)
        return law

    def fit(self, error_shape: tuple[int, ...], like: Tensor) -> None:
        """Prepare for errors of this shape, in the dtype and on the device of `like`."""
        if self.noise is None or not self.noise.constant or self.noise.is_complex:
            return
        # Noise that is zero would cost the closed forms and their accuracy. A batch of zeros keeps its shape.
        value = self.noise(0.0)
        fits = all(size in (1, full) for size, full in zip(value.shape[::-1], error_shape[::-1], strict=False))
        if fits and value.ndim <= len(error_shape) and not (value.requires_grad or value.any()):
            self.noise = None

    def respond(self, drive: "Drive", error: Tensor) -> Sequence[Tensor]:
        """E' without the noise, followed by the rates of the law's states."""
        if self.adaptive:
            drive.gain = self.adapt(drive.moment.t, error if drive.slopes == "exact" else error.detach())
        rate = -drive.gain * (error if self.linear else from_real(drive.activate(as_real(error)), error))
        for weight, integral in zip((self.integral_gain, self.double_integral_gain), drive.integrals, strict=False):
            rate = rate - weight.to(drive.gain)[..., None, None] * integral
        return [rate, error, *drive.integrals][: 1 + len(drive.integrals)]

    def _order(self) -> int:
        wanted = [x.requires_grad or bool(x.any()) for x in (self.integral_gain, self.double_integral_gain)]
        return 2 if wanted[1] else int(wanted[0])

    def activate(self, e: Tensor) -> Tensor:
        """F(e), with the parameters of a module in the precision of `e`."""
        if isinstance(self.activation, nn.Module):
            own = {name: x.to(e.dtype) for name, x in self.activation.named_parameters() if x.dtype != e.dtype}
            if own:
                return torch.func.functional_call(self.activation, own, e)
        return self.activation(e)

    def _probe_activation(self) -> bool:
        if isinstance(self.activation, type) or not callable(self.activation):
            raise InputError(f"activation must be a function such as tz.activations.Power(3); got {self.activation!r}.")
        tensors = list(self.activation.parameters()) if isinstance(self.activation, nn.Module) else []
        e = torch.tensor(
            [1e-14, 1e-7, 0.0, -0.3, 2.0], dtype=torch.float64, device=tensors[0].device if tensors else "cpu"
        )
        try:
            with torch.no_grad():
                whole = self.activate(e.clone() if transforming() else e.clone().requires_grad_())
                apart = torch.cat([self.activate(part) for part in e.clone().split(1)])
            elementwise = whole.shape == e.shape and torch.allclose(whole, apart, equal_nan=True)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(
                f"activation must take a tensor of any shape and return one; it raised {error!r}."
            ) from error
        if not elementwise:
            raise InputError("activation must be elementwise: each entry of F(E) may depend on that entry of E alone.")
        if not whole[3:].isfinite().all():
            raise InputError(
                "activation must be finite for errors of both signs; write a root as e.sign() * e.abs()**r."
            )
        return bool(whole[0] / e[0] > 1.1 * whole[1] / e[1] > 0 and not whole[2].abs() > 0)

    def check(self) -> None:
        """Refuse gains that cannot work. Learnable ones may have moved since the law was built."""
        if self._order() > self.order:
            raise InputError(
                "An integral gain was set after the network was built, which has no state for it. Build it anew."
            )
        for module in self.modules():
            if isinstance(module, Activation):
                module.check()
        if self.steady:
            require_gain(self.gain, "gain", zero=False)
        if self.order or isinstance(self.gain, Signal):
            require_gain(self.integral_gain, "integral_gain", zero=True)
            require_gain(self.double_integral_gain, "double_integral_gain", zero=True)
        if self.order == 2 and self.double_integral_gain.any():
            self.batch_shape()
            product = self.gain * self.integral_gain if self.steady and self.linear else 1e300 * self.integral_gain
            if ((product <= self.double_integral_gain) & (self.double_integral_gain > 0)).any():
                raise InputError(
                    "The law is unstable: gain × integral_gain must exceed double_integral_gain. "
                    "Raise either of the first two."
                )

    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(
            gain=() if self.adaptive else self.gain.shape,
            integral_gain=self.integral_gain.shape,
            double_integral_gain=self.double_integral_gain.shape,
        )

    def gains(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        """γ at times (T,), as (T, *batch, 1, 1), unless it depends on the error."""
        if self.steady:
            return self.gain.to(t.device, dtype)[..., None, None].expand(len(t), *self.gain.shape, 1, 1)
        values = as_tensor(self.gain.values(t), "gain", dtype, finite=False, real=True)
        require_gain(values, "gain", zero=True, t=t)
        return values[..., None, None]

    def adapt(self, t: Tensor, error: Tensor) -> Tensor:
        """γ(t, ‖E‖), as (*batch, 1, 1)."""
        norm, time = frobenius(error), t.to(error.real.dtype)
        try:
            value = self.gain(time, norm)
        except (RuntimeError, ValueError, TypeError):
            # A rule written for one number, with `if` or `math`.
            value = as_tensor([self.gain(time, one) for one in norm.flatten()], "gain", finite=False).view(norm.shape)
        value = as_tensor(value, "gain", norm.dtype, norm.device, finite=False, real=True)
        # A trial step that overflows is the solver's to reject.
        require_gain(value.where(norm < 1e30, 1), "gain", zero=True, t=t)
        return value[..., None, None]

    def over(self, t: Tensor, dtype: torch.dtype, error_shape: Sequence[int] = (1, 1)) -> Moment:
        """The moment of all times (T,) together. An error that is not a matrix is held as a column."""
        gains = None if self.adaptive else self.gains(t, dtype)
        if self.noise is None:
            return Moment(t, gains, None)
        values = cast(self.noise.values(t), dtype).to(t.device)
        if not is_pure():
            self.noise.require_finite(t, values)
        if len(error_shape) != 2:
            shape = torch.broadcast_shapes(self.noise.shape, error_shape)
            values = values.view(len(t), *[1] * (len(shape) - len(self.noise.shape)), *self.noise.shape)
            values = values.expand(len(t), *shape).reshape(len(t), *shape[: len(shape) - len(error_shape)], -1, 1)
        return Moment(t, gains, values)

    def moments(self, t: Tensor, dtype: torch.dtype, error_shape: Sequence[int] = (1, 1)) -> list[Moment]:
        """One moment for each of the times (T,)."""
        return by_time(self.over(t, dtype, error_shape), len(t))

    def drive(self, t: Any, dtype: torch.dtype, integrals: Sequence[Tensor] = ()) -> "Drive":
        """The right-hand side at one time, for errors that are matrices (*batch, r, c)."""
        time = as_tensor(t, "t", torch.float64, finite=False).reshape(1)
        return Drive(self, self.moments(time, dtype)[0], integrals)

    def extra_repr(self) -> str:
        gains = {
            "gain": self.gain,
            "integral_gain": self.integral_gain,
            "double_integral_gain": self.double_integral_gain,
        }
        return ", ".join(f"{k}={v.item():g}" for k, v in gains.items() if isinstance(v, Tensor) and v.ndim == 0 and v)


def chosen_law(law: Any, gain: Any, activation: Any, integral_gain: Any, double_integral_gain: Any) -> Law:
    """The `law` that a network was given, or else the standard one with the other arguments."""
    if law is None:
        return Law(10.0 if gain is None else gain, activation, integral_gain, double_integral_gain)
    if not isinstance(law, Law):
        raise InputError(f"law must be a tz.Law or one of tz.laws; got {law!r:.80}. Wrap a function in tz.laws.Custom.")
    given = {"gain": gain is not None, "activation": activation is not None}
    for name, value in (("integral_gain", integral_gain), ("double_integral_gain", double_integral_gain)):
        given[name] = not (isinstance(value, int | float) and value == 0)
    if names := [name for name in given if given[name]]:
        raise InputError(f"law= is the whole law, so {' and '.join(names)} would have no effect. Give that to the law.")
    return law


def layer_width(settings: Settings) -> float:
    """The `layer` of a `Drive`. A solver chatters around one that is narrower than its tolerances."""
    return max(100 * settings.atol, settings.rtol * min(1.0, 1e10 * settings.atol))


def newton_slopes(cautious: bool) -> str:
    """The `slopes` of a `Drive` whose Jacobian goes to the stiff method."""
    return "steep" if cautious else "local"


@dataclass
class Drive:
    """A law at one moment: `drive(E)` is the E' that it asks for.

    Attributes:
        integrals: the law's own states; for the standard law ∫E and ∬E, as far as it has them.
        layer: within this distance of zero a steep activation is a straight line, so that its slope is finite.
        settled: the entries, in `as_real` form, that have reached zero. The linear law holds them there.
        slopes: what autograd sees. "exact"; "local", with the gain held fixed; or "steep", with F(e)/e as well
            where that exceeds F'(e), because Newton's method circles around the zero of a root. "secant" does that
            for any activation, since from far away it also overshoots on one that saturates.
            "at zero" replaces F itself by its tangent there.
    """

    law: Law
    moment: Moment
    integrals: Sequence[Tensor] = ()
    layer: float = 1e-8
    settled: Tensor | None = None
    slopes: str = "exact"
    #: The last error seen, and the gain that went with it.
    error: Any = None
    gain: Any = None
    #: The rates of the law's states at that error.
    state_rates: Sequence[Tensor] = ()
    #: The last Jacobian inverted for an error whose solutions form branches.
    jacobian: Tensor | None = None
    #: For which members the last Jacobian was seen not to have the rank that it had at the start.
    rank_changed: Tensor | None = None

    def __post_init__(self) -> None:
        self.gain = self.moment.gain

    def __call__(self, error: Tensor) -> Tensor:
        rate = self.feedback(error)
        return rate if self.moment.noise is None else rate + self.moment.noise

    def feedback(self, error: Tensor) -> Tensor:
        """The law without its noise."""
        self.error = error
        rate, *self.state_rates = self.law.respond(self, error)
        return rate

    def activate(self, e: Tensor) -> Tensor:
        """F(e) as a solver needs it."""
        if self.slopes == "exact":
            return self._layered(e)
        if self.slopes == "at zero":
            return self._layered(e.new_full((1,), self.layer)) / self.layer * e
        # The slope comes from a difference, as a plain product is far cheaper to differentiate for every row.
        with torch.no_grad():
            step = torch.finfo(e.dtype).eps ** 0.25 * (e.abs() + 1e-3 * self.layer)
            slope = (self._layered(e + step) - self._layered(e - step)) / (2 * step)
            value = self._layered(e)
            if self.slopes == "secant" or (self.slopes == "steep" and self.law.steep):
                slope = torch.fmax(slope, value / e)
        return value + slope * (e - e.detach())

    def _layered(self, e: Tensor) -> Tensor:
        if not self.law.steep:
            return self.law.activate(e)
        outside = torch.copysign(e.abs().clamp(min=self.layer), e.detach())
        slope = self.law.activate(outside) / outside
        return (slope if self.settled is None else slope.where(~self.settled, 1)) * e
