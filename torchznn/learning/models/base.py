"""What the five learned models share: a network on standardised features, under a rule that each defines."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, atomic
from torchznn.core.tensors import Rows, as_tensor, choice, count
from torchznn.learning.models.features import Features
from torchznn.learning.models.file_format import FORMAT_VERSION, KEY
from torchznn.learning.models.prediction import Prediction, predict
from torchznn.learning.models.regressors import MLP, RBF, Custom, Regressor
from torchznn.learning.models.stepper import Stepper
from torchznn.learning.models.training_range import RANGE_MARGIN, RangeWarning

#: A window of outputs ↦ what the network says there, with the inputs fixed.
Rate = Callable[[Tensor], Tensor]

MAX_LAGS = 1000
MAX_WEIGHTS = 10_000_000
_BLOCK_ROWS = 2**14


def _whole_numbers(value: Any, name: str, least: int) -> list[int]:
    values = value.tolist() if hasattr(value, "tolist") else value
    return [count(item, name, least) for item in (values if isinstance(values, list | tuple) else [values])]


class NeuralIntegrator(Stepper):
    """The base of `ETUNI`, `NARMAX`, `RKNN`, `ABNN` and `PCNN`: net(φ) = offset + scale·(body(φ) + Aφ + c).

    φ holds the newest output, the differences of the older ones, and the inputs. `tz.fit` standardises φ and
    sets the offset and the scale; they stay in the model, which takes and returns the data's own units.

    Args:
        outputs: ny.
        inputs: nu, which may be 0.
        dt: the time between samples.
        hidden: the number of neurons, or a list with one number for each layer. With 0 the model is linear.
        lags: the past outputs that the network sees.
        input_lags: the past inputs that it sees; as many as `lags` by default.
        feedthrough: whether it also sees u[k] when it predicts y[k].
        delay: the dead time in samples, for all inputs or for each.
        network: "mlp" (tanh), "rbf" (Gaussians), your own `nn.Module` from (N, features) to (N, values), or a
            function of these two sizes that returns one.
        skip: whether there is the linear term Aφ.
        angles: the numbers of the inputs that are angles in radians; the network sees their sine and cosine.
        limits: (low, high), numbers or one for each output, at which the outputs are clamped.
        integrating: hide the level of the outputs from the network, as suits a position or an angle on which
            the forces do not depend.

    >>> model = tz.ETUNI(outputs=2, inputs=1, dt=0.1, hidden=[8, 8], lags=3)
    >>> model.history, model.simulate(torch.zeros(3, 2), torch.ones(10, 1)).shape
    (3, torch.Size([10, 2]))
    """

    kinds: ClassVar[dict[str, type["NeuralIntegrator"]]] = {}
    #: Part of the file format.
    kind: ClassVar[str]
    #: The samples that one call of the network predicts.
    ahead = 1
    #: The earlier windows that a multistep rule needs.
    extra_lags = 0

    offset: Tensor
    scale: Tensor
    output_range: Tensor
    input_range: Tensor

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            NeuralIntegrator.kinds[kind] = cls

    def __init__(
        self,
        outputs: int,
        inputs: int = 0,
        dt: float = 1.0,
        hidden: int | Sequence[int] = 20,
        *,
        lags: int = 1,
        input_lags: int | None = None,
        feedthrough: bool = False,
        delay: int | Sequence[int] = 0,
        network: str | nn.Module | Callable[[int, int], nn.Module] = "mlp",
        skip: bool = True,
        angles: Sequence[int] = (),
        limits: Any = None,
        integrating: bool = False,
    ) -> None:
        inputs, lags = count(inputs, "inputs", 0), count(lags, "lags")
        feedthrough = bool(feedthrough and inputs)
        input_lags = lags if input_lags is None else count(input_lags, "input_lags", 1 - feedthrough)
        delays, angles = _whole_numbers(delay, "delay", 0), sorted(set(_whole_numbers(angles, "angles", 0)))
        delays = delays * inputs if len(delays) == 1 else delays
        if len(delays) != inputs:
            raise InputError(f"delay must be one number, or one for each of the {inputs} inputs; got {delay}.")
        if angles and angles[-1] >= inputs:
            raise InputError(f"angles holds numbers of inputs, from 0; got {angles}, and there are {inputs} inputs.")
        rows, dead = input_lags + feedthrough, max(delays, default=0)
        if max(lags, input_lags + dead, self.ahead) > MAX_LAGS:
            raise InputError(f"A model may look at most {MAX_LAGS} samples back or ahead; use a longer dt.")
        super().__init__(outputs, inputs, dt, lags + self.extra_lags, rows + dead, feedthrough)
        self.lags, self.integrating = lags, bool(integrating)
        self.features = Features(self.outputs, lags, rows + self.ahead - 1, delays, angles, not integrating)
        if not self.features.size:
            raise InputError("An integrating model without inputs needs lags of 2 or more; its network sees nothing.")
        #: The arguments that rebuild this model, as plain data.
        self.settings: dict[str, Any] = {
            "outputs": self.outputs,
            "inputs": inputs,
            "dt": self.dt,
            "hidden": _whole_numbers(hidden, "hidden", 0) or [0],
            "lags": lags,
            "input_lags": input_lags,
            "feedthrough": feedthrough,
            "delay": delays,
            "network": choice(network, "network", ("mlp", "rbf")) if not callable(network) else "custom",
            "skip": bool(skip),
            "angles": angles,
            "integrating": self.integrating,
        }
        self.network = self._build(network)
        unit = self.features.spread.new_ones(self.outputs * self.ahead)
        self.register_buffer("offset", 0 * unit)
        self.register_buffer("scale", unit)
        everything = unit.new_tensor([[-torch.inf], [torch.inf]])
        self.register_buffer("output_range", everything.repeat(1, self.outputs))
        self.register_buffer("input_range", everything.repeat(1, inputs))
        self.limits = None if limits is None else self._checked_limits(limits)

    def _build(self, network: Any) -> Regressor:
        hidden = self.settings["hidden"]
        sizes = self.features.size, self.outputs * self.ahead, self.settings["skip"]
        if callable(network):
            return Custom(*sizes, network if isinstance(network, nn.Module) else network(*sizes[:2]))
        if sum(a * b for a, b in zip([sizes[0], *hidden], [*hidden, sizes[1]], strict=True)) > MAX_WEIGHTS:
            raise InputError(f"hidden={hidden} gives more than the limit of {MAX_WEIGHTS:,} weights.")
        if len(hidden) > 1 and 0 in hidden:
            raise InputError(f"Each layer needs a neuron; got hidden={hidden}.")
        if network == "rbf" and len(hidden) > 1:
            raise InputError(f"An RBF network has one layer; got hidden={hidden}.")
        built = MLP(*sizes, hidden) if network == "mlp" else RBF(*sizes, hidden[0])
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            built.reset(generator, torch.randn(100, sizes[0], generator=generator, device="cpu"))
        return built

    def _checked_limits(self, limits: Any) -> Tensor:
        message = f"limits must be (low, high), each a number or {self.outputs} of them, with low < high; got {limits}."
        try:
            ends = [as_tensor(end, "limits", torch.float64, self.scale.device, finite=False) for end in limits]
            low, high = (end.expand(self.outputs) for end in ends)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(message) from error
        if not (low < high).all():
            raise InputError(message)
        return torch.stack([low, high])

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    @property
    def shallow(self) -> bool:
        """Whether the network is an MLP with one hidden layer."""
        return isinstance(self.network, MLP) and self.network.shallow

    def rate(self, y: Tensor, u: Tensor) -> Tensor:
        """What the network gives, in the data's units, for windows of `lags` outputs and of the inputs."""
        return torch.addcmul(self.offset, self.scale, self.network(self.features(y, u)))

    def rate_jacobians(self, y: Tensor, u: Tensor, weights: bool) -> tuple[Tensor, Tensor, Tensor]:
        """`rate` for N windows, and its Jacobians by the windows and by all weights or none."""
        value, by_features, by_weights = self.network.jacobians(self.features(y, u), weights)
        scale = self.scale[:, None]
        by_windows = self.features.pull_back(by_features * scale, y, u)
        return torch.addcmul(self.offset, self.scale, value), by_windows, by_weights.mul_(scale)

    def rule(self, rate: Rate, y: Tensor) -> Tensor:
        """The next output. It must be linear in the window `y` and in the values of `rate`."""
        raise NotImplementedError

    def examples(self, y: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """For the direct approach: windows of `lags` outputs, and what the network should give there.

        `y` is (N, L, ny), and `following` holds the next `ahead` outputs.
        """
        raise NotImplementedError

    def advance(self, y: Tensor, u: Tensor) -> Tensor:
        return self.rule(lambda window: self.rate(window, u), y)

    def jacobians(self, y: Tensor, u: Tensor, weights: bool) -> tuple[Tensor, Tensor, Tensor]:
        """`advance` for N windows, and its Jacobians (N, ny, ·) by the windows and by all weights or none."""
        own, seen = y[0].numel(), self.features.split
        columns = own + u[0].numel()
        total = columns + (sum(weight.numel() for weight in self.network.weights()) if weights else 0)
        # The rule is linear, so it carries the derivatives if they are stacked behind the value.
        seeds = torch.eye(total, own, dtype=y.dtype, device=y.device).view(total, 1, *y.shape[1:])

        def rate(jet: Tensor) -> Tensor:
            value, by_windows, by_weights = self.rate_jacobians(jet[0], u, weights)
            slopes = by_windows[..., :seen] @ jet[1:].flatten(2).permute(1, 2, 0)
            slopes[..., own:columns] += by_windows[..., seen:]
            slopes[..., columns:] += by_weights
            return torch.cat([value[..., None], slopes], 2).permute(2, 0, 1)

        jet = self.rule(rate, torch.cat([y[None], seeds.expand(-1, *y.shape)])).permute(1, 2, 0)
        return jet[..., 0], jet[..., 1 : 1 + columns], jet[..., 1 + columns :]

    @torch.no_grad()
    def linearize(self, y: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        batch = y.shape[:-2]
        y, u = (x.reshape(batch.numel(), *x.shape[-2:]) for x in (y, u))
        value, jacobian, _ = self.jacobians(y, u, False)
        return value.reshape(*batch, -1), jacobian.reshape(*batch, *jacobian.shape[1:])

    def rollout(self, past: Tensor, u: Tensor) -> Tensor:
        """An unchecked free run (B, steps, ny) from windows (B, L, ny), under inputs (B, M + steps − 1, nu)."""
        rows = list(past.unbind(1))
        for inputs in windows(u, self.input_lags).unbind(1):
            rows.append(self(torch.stack(rows[-self.output_lags :], 1), inputs))
        return torch.stack(rows[self.output_lags :], 1)

    def _run(self, past: Tensor, u: Tensor) -> Tensor:
        batch, length = past.shape[1:-1], u.shape[-2]
        size = batch.numel()
        inputs = u.reshape(size, length, self.inputs)
        recent = past[-self.output_lags :].reshape(self.output_lags, size, self.outputs).transpose(0, 1)
        rows = Rows(length)
        rows.add(past)
        block = self.ahead * max(1, _BLOCK_ROWS // (self.ahead * max(size, 1)))
        for start in range(len(past), length, block):
            first, rows_in = (
                start + self.feedthrough - self.input_lags,
                min(block, length - start) + self.input_lags - 1,
            )
            drive = inputs[:, first : first + rows_in] if self.inputs else inputs.new_zeros(size, rows_in, 0)
            values = self.rollout(recent, drive)
            if not values.isfinite().all():
                # The plain loop finds the row, and raises with the run up to there.
                return super()._run(past, u)
            recent = torch.cat([recent, values], 1)[:, -self.output_lags :]
            rows.add(values.transpose(0, 1).reshape(-1, *batch, self.outputs))
        result = rows.result()
        for note in self.excursions(result, u.movedim(-2, 0)):
            warnings.warn(note, RangeWarning, stacklevel=3)
        return result

    def excursions(self, y: Tensor, u: Tensor) -> list[str]:
        """A sentence for each channel of y (T, ..., ny) and u (T, ..., nu) that leaves the training range."""
        notes = []
        for role, values, (low, high) in (("output", y, self.output_range), ("input", u, self.input_range)):
            margin = RANGE_MARGIN * (high - low)
            outside = (values < low - margin) | (values > high + margin)
            for i in outside.flatten(0, -2).any(0).nonzero().flatten().tolist():
                name = getattr(self.report, f"{role}_names")[i] if self.report else i
                least, most = values[..., i].detach().aminmax()
                notes.append(
                    f"The {role} {name} leaves the training range [{low[i]:.4g}, {high[i]:.4g}] at row "
                    f"{int(outside[..., i].nonzero()[0, 0])} and spans [{least:.4g}, {most:.4g}]; "
                    "the model extrapolates there."
                )
        return notes

    def predict(self, data: Any, start: int | None = None) -> Prediction:
        """Run free over a `Recording`, each gap-free piece on its own, and measure the error.

        Args:
            data: a `Recording`, or a list of them.
            start: the measured rows of each piece that start the model and are not scored; `history` by default.
        """
        return predict(self, data, start)

    def with_dt(self, dt: float) -> Self:
        """A copy that steps by `dt`. Only an RKNN, ABNN or PCNN with one lag has one."""
        raise InputError(
            f"{type(self).__name__} learns the step over dt = {self.dt:g} and is tied to it. "
            f"Train it again at dt = {dt}, or use an RKNN with one lag."
        )

    def export(self) -> torch.export.ExportedProgram:
        """One step, from windows (B, L, ny) and (B, M, nu) to (B, ny), by `torch.export`, for any B."""
        example = (
            self.scale.new_zeros(2, self.output_lags, self.outputs),
            self.scale.new_zeros(2, self.input_lags, self.inputs),
        )
        batch = {0: torch.export.Dim("batch")}
        return torch.export.export(copy.deepcopy(self), example, dynamic_shapes=(batch, batch))

    def save(self, path: PathLike) -> None:
        """Write the model at exactly `path`, for `tz.load`."""
        with atomic(path) as scratch, scratch.open("wb") as stream:
            torch.save({KEY: self.pack()}, stream)

    def pack(self) -> dict[str, Any]:
        """The model as the plain data that a file holds; `storage.unpack` rebuilds it."""
        report = None
        if self.report:
            baseline = self.report.baseline
            report = {**vars(self.report), "baseline": baseline and baseline.pack()}
        state = {name: value.detach().cpu() for name, value in self.state_dict().items()}
        return {
            "version": FORMAT_VERSION,
            "kind": self.kind,
            "settings": self.settings,
            "state": state,
            "report": report,
        }


def windows(rows: Tensor, length: int) -> Tensor:
    """All windows (B, T − length + 1, length, n) of rows (B, T, n), as a view."""
    return rows.unfold(1, length, 1).transpose(2, 3)
