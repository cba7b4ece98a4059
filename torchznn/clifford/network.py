"""The Clifford-valued Hopfield network with delays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchznn.clifford.activation import as_activation, check_activation
from torchznn.clifford.algebra import Clifford
from torchznn.clifford.delays.equations import Equations
from torchznn.clifford.delays.history import Start
from torchznn.clifford.delays.integrator import Simulation
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.delays.point_delay import Delay
from torchznn.clifford.timescale import TimeScale
from torchznn.core.errors import InputError, SolverError
from torchznn.core.ode.flow import Settings
from torchznn.core.ode.solve import System
from torchznn.core.results.solution import Solution
from torchznn.core.signals.base import Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, broadcast_batches, keep, own_dtype, placement, positive

MAX_STATES = 8192

Report = Callable[[Tensor, Tensor, dict[str, Any]], Solution]


def per_neuron(value: Any, name: str, neurons: int, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """A real number for all neurons, or (*batch, N) with one for each."""
    tensor = as_tensor(value, name, dtype, device, real=True)
    if tensor.ndim and tensor.shape[-1] not in (1, neurons):
        raise InputError(
            f"{name} must be a number, or one for each of the {neurons} neurons; got shape {tuple(tensor.shape)}. "
            "A batch of numbers has shape (*batch, 1)."
        )
    if neurons > 1 and tensor.shape == (neurons, neurons) and tensor.any() and tensor.equal(tensor.diag().diag()):
        raise InputError(f"{name} is a diagonal matrix, which would be read as a batch. Give its diagonal.")
    return tensor


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _needed(term: Tensor | None) -> Tensor | None:
    return term if term is not None and (term.requires_grad or term.any()) else None


class CliffordHopfield(System):
    """N neurons with values in a Clifford algebra, on a time scale:

        x^Δ = −C x(t − γ) + A f(x) + B f(x(t − σ(t))) + G ∫₀^∞ K(s) f(x(t − s)) Δs + E

    Run it with `solve`, from a state (*batch, N, dim) that stands for all of the past, or from a history:
    any signal of that shape. Weights multiply from the left, and may have batch dimensions in front.
    A delayed time that falls in a gap takes the nearest point of the scale.

    Args:
        algebra: a `Clifford`.
        C: the real leakage rates, (N,); one number will do if a weight gives N.
        A: the weights without delay, (N, N, dim).
        B: the weights behind the delay σ, (N, N, dim).
        G: the weights behind the kernel, (N, N, dim).
        E: the input, (N, dim): a constant or any signal.
        activation: f, as a function of tensors (..., N, dim) or a formula in x; tanh by default.
        lipschitz: the bound on each coefficient's slope, which certificates need: a number, (N,) or (N, dim).
        leakage_delay: the constant γ.
        delay: σ, as a number or any scalar signal.
        max_delay: the bound on σ. A σ that varies needs one.
        kernel: K, as an `ExponentialKernel`, a `Kernel`, or the function to make one of.
        timescale: a `TimeScale`; the reals by default.

    >>> net = tz.CliffordHopfield(tz.Clifford(0, 0), C=[1.0], leakage_delay=1.0)    # x' = −x(t − 1)
    >>> tz.solve(net, [[1.0]], [0.0, 0.5, 2.0]).y.flatten()
    tensor([ 1.0000,  0.5000, -0.5000], dtype=torch.float64)
    """

    state_dims = 2
    C: Tensor
    A: Tensor | None
    B: Tensor | None
    G: Tensor | None
    lipschitz: Tensor | None

    def __init__(
        self,
        algebra: Clifford,
        C: Any,
        A: Any = None,
        B: Any = None,
        G: Any = None,
        E: Any = None,
        *,
        activation: Any = None,
        lipschitz: Any = None,
        leakage_delay: Any = 0.0,
        delay: Any = 0.0,
        max_delay: float | None = None,
        kernel: Any = None,
        timescale: TimeScale | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(algebra, Clifford):
            raise InputError(f"algebra must be a tz.Clifford(p, q); got {algebra!r:.80}.")
        if not isinstance(timescale, TimeScale | None):
            raise InputError(f"timescale must be a tz.TimeScale, such as TimeScale.discrete(h); got {timescale!r:.80}.")
        self.algebra, self.timescale = algebra, timescale or TimeScale.real()
        self.E = None if E is None else as_signal(E, "E")
        self._adaptable = not any(map(own_dtype, (C, A, B, G, self.E)))
        self._set_weights(C, {"A": A, "B": B, "G": G}, *placement(C, A, B, G, self.E))
        self._set_activation(activation, lipschitz)
        self._set_delays(leakage_delay, delay, max_delay)
        if isinstance(kernel, int | float):
            raise InputError(f"kernel is a number; for that rate of decay, give tz.ExponentialKernel({kernel}).")
        if G is not None and kernel is None:
            raise InputError("G weighs a distributed delay, which needs a kernel, such as tz.ExponentialKernel(2.0).")
        self.kernel = kernel if isinstance(kernel, ExponentialKernel | Kernel | None) else Kernel(kernel)
        self.batch_shape()

    def _set_weights(self, C: Any, weights: dict[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        C = as_tensor(C, "C", dtype, device, real=True)
        given = {k: as_tensor(w, k, dtype, device, real=True) for k, w in weights.items() if w is not None}
        sizes = [*C.shape[-1:], *(weight.shape[-2] for weight in given.values() if weight.ndim > 2)]
        if self.E is not None:
            sizes += self.E.shape[-2:-1]
        self.neurons = N = next((size for size in sizes if size != 1), 1)
        if not 0 < N * self.algebra.dim <= MAX_STATES:
            raise InputError(
                f"{N:,} neurons of {self.algebra} are {N * self.algebra.dim:,} real states; a network has from 1 to "
                f"the limit of {MAX_STATES:,}."
            )
        keep(self, "C", per_neuron(C, "C", N, dtype, device))
        for name in weights:
            if name in given:
                self._require_shape(name, given[name].shape, (N, N, self.algebra.dim))
            keep(self, name, given.get(name))
        if self.E is not None:
            self._require_state(self.E)

    def _require_shape(self, name: str, shape: Sequence[int], wanted: tuple[int, ...]) -> None:
        if 0 in shape:
            raise InputError(f"{name} is empty; it has shape {tuple(shape)}.")
        if tuple(shape[-len(wanted) :]) != wanted:
            raise InputError(
                f"{name} has shape {tuple(shape)}, but {self.neurons} neuron(s) of {self.algebra}, whose numbers have "
                f"{self.algebra.dim} coefficient(s), need {wanted}."
            )

    def _require_state(self, signal: Signal) -> None:
        if signal.is_complex:
            raise InputError(f"{signal.name} must hold real coefficients; torch.view_as_real gives those of Cl(0, 1).")
        self._require_shape(signal.name, signal.shape, (self.neurons, self.algebra.dim))

    def _set_activation(self, activation: Any, lipschitz: Any) -> None:
        self.activation = torch.tanh if activation is None else as_activation(activation)
        if activation is None and lipschitz is None:
            lipschitz = 1.0
        if lipschitz is not None:
            lipschitz = as_tensor(lipschitz, "lipschitz", torch.float64, self.C.device, real=True).detach()
            lipschitz = lipschitz[:, None] if lipschitz.ndim == 1 else lipschitz
            shapes = [(), (1, 1), (self.neurons, 1), (self.neurons, self.algebra.dim)]
            if lipschitz.shape not in shapes or not (lipschitz > 0).all():
                raise InputError(
                    f"lipschitz must be positive: a number, one for each of the {self.neurons} neurons, or "
                    f"{shapes[-1]}; got {lipschitz.squeeze().tolist()!s:.80}."
                )
        keep(self, "lipschitz", lipschitz)
        self.check_activation()

    def check_activation(self) -> None:
        """Look for states on which the activation fails or breaks its bound."""
        check_activation(self.activation, self.C.new_zeros(self.neurons, self.algebra.dim), self.lipschitz)

    def _set_delays(self, leakage_delay: Any, delay: Any, max_delay: float | None) -> None:
        self.leakage_delay = as_signal(0.0 if leakage_delay is None else leakage_delay, "leakage_delay")
        self.delay = as_signal(0.0 if delay is None else delay, "delay")
        self.max_delay = None if max_delay is None else positive(max_delay, "max_delay", zero=True)
        for signal in (self.leakage_delay, self.delay):
            if signal.shape or signal.is_complex:
                raise InputError(f"{signal.name} must be one real number for all neurons; got shape {signal.shape}.")
        if not self.leakage_delay.constant:
            raise InputError("leakage_delay must be a constant; only delay may vary with time.")
        if not self.delay.constant and max_delay is None:
            raise InputError("A delay that varies needs max_delay, the bound that says how much of the past to keep.")
        for lag in self.delays():
            if lag.signal.constant:
                lag.check(0.0, 0.0)

    def delays(self) -> tuple[Delay, Delay]:
        """The leakage delay and the delay, with their present bounds."""

        def bounded(signal: Signal, bound: float | None) -> Delay:
            if bound is None:
                bound = positive(signal.values(self.C.new_zeros(1, dtype=torch.float64))[0], signal.name, zero=True)
            return Delay(signal, bound, self.timescale)

        return bounded(self.leakage_delay, None), bounded(self.delay, self.max_delay)

    def batch_shape(self, **others: Sequence[int]) -> tuple[int, ...]:
        """The batch dimensions of the coefficients, broadcast with the named shapes `others`."""
        shapes = {name: weight.shape[:-3] for name in "ABG" if (weight := getattr(self, name)) is not None}
        return broadcast_batches(C=self.C.shape[:-1], E=self.E.shape[:-2] if self.E else (), **shapes, **others)

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        """x' at the time `t` and the state `x`, for a network on the reals that has no delays."""
        if any(lag.bound for lag in self.delays()) or self.G is not None or self.timescale.max_graininess:
            raise InputError("A network with delays or gaps depends on its past, so it has no field. Use tz.solve.")
        rate = -self.C[..., None] * x
        if (weights := _plus(self.A, self.B)) is not None:
            rate = rate + self.algebra.product(weights, self.activation(x)[..., None, :, :]).sum(-2)
        return rate if self.E is None else rate + self.E(t).to(rate)

    def initial_state(self, y0: Any, t0: Any) -> tuple[Tensor, list[Signal]]:
        """The state at `t0` and the history, from the start `y0`."""
        return self.read_starts({"x0": y0}, t0)

    def read_starts(self, starts: dict[str, Any], t0: Any) -> tuple[Tensor, list[Signal]]:
        """The first state at `t0`, in the precision of the run, and a history for each of the named `starts`."""
        signals = []
        for name, value in starts.items():
            if value is None:
                raise InputError(f"{name} is missing: give a state ({self.neurons}, {self.algebra.dim}) or a history.")
            signals.append(signal := as_signal(value, name))
            self._require_state(signal)
            signal.require_span(float(t0) - max(lag.bound for lag in self.delays()), float(t0))
        adapts = self._adaptable and self.C.dtype == torch.float64
        dtype, device = placement(*signals, None if adapts else self.C)
        return signals[0](t0).to(self.C.device if device.type == "cpu" else device, dtype), signals

    def evolve(self, state: tuple[Tensor, list[Signal]], t: Tensor, settings: Settings) -> Solution:
        """Run from the `state` of `initial_state` through the times `t`, with the `settings` of `solve`."""
        return self.simulate(state, t, settings, lambda t, X, stats: Solution(t, X[:, 0], stats=stats))

    def simulate(
        self,
        state: tuple[Tensor, list[Signal]],
        t: Tensor,
        settings: Settings,
        report: Report,
        gains: Sequence[Tensor] = (),
    ) -> Solution:
        """As `evolve`, with the error under the four `gains` if there are any; `report` makes the solution."""
        lead, signals = state
        starts = {signal.name: signal.shape[:-2] for signal in signals}
        batch = self.batch_shape(**starts, **{f"k{i + 1}": gain.shape[:-1] for i, gain in enumerate(gains)})
        times = self.timescale.snap(t)[1]
        leakage, delay = self.delays()
        equations = self._equations(lead, batch, gains, leakage, delay)
        simulation = Simulation(
            equations,
            Start(signals, batch, float(times[0]), lead),
            self.timescale,
            None if equations.leak is None else leakage,
            None if equations.lag is None and equations.B is None else delay,
            None if equations.spread is None and equations.G is None else self.kernel,
            self.E,
            settings,
        )
        for lag in (leakage, delay):
            lag.check(float(times[0]), float(times[-1]))

        def finish(X: Tensor) -> Solution:
            return report(t[: len(X)], X.unflatten(-1, equations.number), simulation.stats)

        try:
            return finish(simulation.run(times))
        except SolverError as error:
            error.partial = finish(error.partial)
            raise

    def _equations(
        self, lead: Tensor, batch: tuple[int, ...], gains: Sequence[Tensor], leakage: Delay, delay: Delay
    ) -> Equations:
        number = (self.neurons, self.algebra.dim)

        def diagonal(*copies: Tensor) -> Tensor | None:
            return _needed(torch.stack([c.to(lead)[..., None].expand(*batch, *number).flatten(-2) for c in copies]))

        A, B, G = (
            w if w is None else self.algebra.real_form(w.to(lead)).mT for w in map(_needed, (self.A, self.B, self.G))
        )
        own = lag = spread = None
        if gains:
            k1, k2, k3, k4 = (gain.to(lead) for gain in gains)
            own, lag, spread = (diagonal(k.new_zeros(()), k) for k in (k1, k3, k4))
            leak = diagonal(self.C, self.C.to(lead) + k2)
        else:
            leak = diagonal(self.C)
        if not leakage.bound and not _learned(leakage):
            own, leak = _plus(own, leak), None
        if not delay.bound and not _learned(delay):
            own, lag, A, B = _plus(own, lag), None, _plus(A, B), None
        spread = None if self.kernel is None else spread
        shape = (2 if gains else 1, *batch, number[0] * number[1])
        return Equations(self.activation, number, shape, own, leak, lag, spread, A, B, G)

    def extra_repr(self) -> str:
        return f"{self.algebra}, neurons={self.neurons}, timescale={self.timescale}"


def _learned(delay: Delay) -> bool:
    return any(tensor.requires_grad for tensor in (*delay.signal.parameters(), *delay.signal.buffers()))
