"""Tuning a controller's weights on the cost of its closed loop."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from torchznn.control.predictive.controller import PredictiveController
from torchznn.control.predictive.loop import Loop, warn_of_broken_limits
from torchznn.control.predictive.results import ControlRun
from torchznn.control.predictive.settings import WEIGHTS, channels_of
from torchznn.core.errors import InputError, SolverError
from torchznn.core.tensors import choice, positive
from torchznn.learning.models.stepper import Stepper

# In the default cost, an excess over a firm limit counts this many times an error of the same share of its size.
_VIOLATION_FACTOR = 1e3
# Adam's memories are short, because a tuning takes tens of steps and the gradient shrinks by orders on the way.
_BETAS = 0.7, 0.9
_SCENARIO = "x0", "u_previous", "disturbance", "noise", "measured", "preview", "missing"


class ControlModule(LightningModule):
    """Tunes a controller's weights under `Trainer.fit`, by the gradient of the closed-loop cost.

    An epoch runs all scenarios as one batch, and takes one step of Adam on the logarithm of each weight of each
    channel. A weight of zero stays zero. Afterwards the controller has the best weights that were tried, and `run`
    holds the `ControlRun` under them. It logs `train/cost`, `train/error`, `train/violation`, `train/converged`,
    `validation/cost`, and each weight, as `move_weight/0`.

    Args:
        plant: as for `closed_loop`; it may differ from the model, and for each scenario.
        controller: the `PredictiveController` to tune.
        y0: the starts, (*batch, ny).
        reference: the wanted outputs, (T + 1, *batch, ny).
        u_guess: as for `closed_loop`.
        cost: a function from a `ControlRun` to a tensor, whose mean is to be least. By default it is the mean of J's
            terms on the plant itself, under the weights that the controller comes with, and a price on `violation`.
        tune: the names of the weights to tune; by default all four.
        learning_rate: about the most by which the logarithm of a weight changes in an epoch.
        validation: arguments of `closed_loop` that replace these for scenarios that are only logged.
        **scenario: its other arguments, as `disturbance`, `noise` and `measured`.

    >>> from lightning import Trainer
    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> mpc = tz.PredictiveController(plant, 3, move_weight=10.0)
    >>> module = tz.control.predictive.ControlModule(plant, mpc, [0.0], torch.ones(6, 1), cost=lambda run: run.error)
    >>> Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False,
    ...         enable_progress_bar=False, enable_model_summary=False).fit(module)
    >>> module.run.y.shape, bool(mpc.move_weight < 10)
    (torch.Size([6, 1]), True)
    """

    run: ControlRun
    #: The first cost, by which the loss is divided, and the least so far; NaN before the first epoch.
    first_cost: Tensor
    best_cost: Tensor
    #: The price (ny,) of a squared excess over a limit in the default cost, and the size that it is judged by.
    price: Tensor
    limit_size: Tensor

    def __init__(
        self,
        plant: Stepper,
        controller: PredictiveController,
        y0: Any,
        reference: Any,
        u_guess: Any = None,
        *,
        cost: Callable[[ControlRun], Tensor] | None = None,
        tune: Sequence[str] = WEIGHTS,
        learning_rate: float = 0.3,
        validation: Mapping[str, Any] | None = None,
        **scenario: Any,
    ) -> None:
        super().__init__()
        self._scenario = {"y0": y0, "reference": reference, "u_guess": u_guess, **scenario}
        self._validation = None if validation is None else {**self._scenario, **validation}
        if unknown := sorted((self._validation or self._scenario).keys() - {"y0", "reference", "u_guess", *_SCENARIO}):
            raise InputError(f"A scenario has no {unknown[0]}; it has y0, reference, u_guess, {', '.join(_SCENARIO)}.")
        if validation is None:
            # This is how Lightning is told that there is nothing to validate on.
            self.validation_step = self.val_dataloader = None  # type: ignore[assignment]
        self.plant, self.controller, self.cost = plant, controller, cost
        self.learning_rate = positive(learning_rate, "learning_rate")
        self._past = getattr(controller, "past", None)
        self._note_weights()

        names = [choice(name, "tune", WEIGHTS) for name in ([tune] if isinstance(tune, str) else tune)]
        tuned = [name for name in names if self.get_buffer(name).any()]
        if not tuned:
            raise InputError(f"tune must name a weight that is not zero; got {tune!r:.80}.")
        #: The logarithm of the factor on each channel's weight.
        self.factors = nn.ParameterDict({name: torch.zeros_like(self.get_buffer(name).diagonal()) for name in tuned})
        for name in tuned:
            self.register_buffer(f"best_{name}", self.get_buffer(name).clone())
        self.register_buffer("first_cost", self.price.new_tensor(torch.nan))
        self.register_buffer("best_cost", self.price.new_tensor(torch.nan))

    @torch.no_grad()
    def _note_weights(self) -> None:
        """Keep the weights that the controller comes with, as matrices. Those that it scales itself take one step."""
        controller = self.controller
        with self._restarting():
            loop = Loop(self.plant, controller, self._scenario)
            controller.silence()
            loop.advance()
            tuning = controller.tuning
        output, move = (x.reshape(-1, *x.shape[-2:]).mean(0) for x in (tuning.output_weight, tuning.move_weight))
        weights = {"output_weight": output, "terminal_weight": output, "move_weight": move, "input_weight": 0 * move}
        for name in ("terminal_weight", "input_weight"):
            if (given := getattr(controller, name)) is not None:
                weights[name] = self._channels(name).matrix(given, name).to(output)
        for name, weight in weights.items():
            self.register_buffer(name, weight.reshape(-1, *weight.shape[-2:]).mean(0))

        sizes, limit_sizes = (x.reshape(-1, len(output)).mean(0) for x in (tuning.output_size, tuning.limit_size))
        price = _VIOLATION_FACTOR * (output.diagonal() * sizes**2).max() / limit_sizes**2
        if controller.violation_weight is not None:
            price = self._channels("violation_weight").vector(controller.violation_weight, "violation_weight")
        self.register_buffer("price", price.to(output).clone())
        self.register_buffer("limit_size", limit_sizes)

    def _channels(self, name: str) -> Any:
        return channels_of(name, self.controller.settings, self.controller.model)

    @contextlib.contextmanager
    def _restarting(self) -> Iterator[None]:
        """For a run that takes no gradient by the models, and leaves the controller as it found it."""
        modules = [x for x in (self.plant, self.controller) if isinstance(x, nn.Module)]
        learned = [x for module in modules for x in module.parameters() if x.requires_grad]
        try:
            for parameter in learned:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in learned:
                parameter.requires_grad_(True)
            if self._past is not None:
                self.controller.reset(*self._past)

    def weights(self) -> dict[str, Tensor]:
        """The tuned weights as they are now, as matrices."""
        roots = {name: (factor / 2).exp() for name, factor in self.factors.items()}
        return {name: root[:, None] * self.get_buffer(name) * root for name, root in roots.items()}

    def best_weights(self) -> dict[str, Tensor]:
        """Those with the least cost on the training scenarios so far."""
        return {name: self.get_buffer(f"best_{name}") for name in self.factors}

    def _assign(self, weights: dict[str, Tensor]) -> None:
        # The defaults of the others would follow the tuned ones.
        matrices = {name: self.get_buffer(name) for name in ("output_weight", "move_weight")} | weights
        diagonal = {name: x.diagonal() for name, x in matrices.items() if x.equal(x.diagonal().diag_embed())}
        self.controller.configure(**matrices | diagonal)

    def forward(self, scenario: Mapping[str, Any] | None = None, best: bool = False) -> tuple[Tensor, ControlRun]:
        """The cost and the run of the training scenarios or of others, under the present or the `best` weights.

        The controller keeps these weights.
        """
        weights = self.best_weights() if best else self.weights()
        with self._restarting():
            try:
                self._assign(weights)
                loop = Loop(self.plant, self.controller, dict(scenario or self._scenario))
                self.controller.silence()
                run = loop.run()
            finally:
                self._assign({name: x.detach().clone() for name, x in weights.items()})
        cost = (self._default_cost(loop, run) if self.cost is None else self.cost(run)).mean()
        if not cost.isfinite():
            raise SolverError(f"The closed-loop cost is {cost.item()}, so it has no gradient to tune by.", partial=run)
        return cost, run

    def _default_cost(self, loop: Loop, run: ControlRun) -> Tensor:
        inputs = run.u
        if (resting := self.controller.input_reference) is not None:
            inputs = inputs - self._channels("input_reference").vector(resting, "input_reference").to(inputs)
        terms = {"output_weight": loop.errors(1), "move_weight": loop.moves(), "input_weight": inputs}
        total = sum((x @ self.get_buffer(name).to(x) * x).sum(-1) for name, x in terms.items())
        assert run.violation is not None
        return 0.5 * (total + run.violation[1:].square() @ self.price.to(inputs))

    def _keep_if_best(self, cost: Tensor) -> None:
        if not self.best_cost <= cost:
            self.best_cost.copy_(cost.detach())
            for name, weight in self.weights().items():
                self.get_buffer(f"best_{name}").copy_(weight.detach())

    @property
    def progress(self) -> float:
        """The share of the epochs that is done."""
        return min((self.current_epoch + 1) / max(self.trainer.max_epochs or 1, 1), 1.0)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.factors.parameters(), self.learning_rate, _BETAS)

    def train_dataloader(self) -> range:
        return range(1)

    def val_dataloader(self) -> range:
        return range(1)

    def training_step(self, batch: int) -> Tensor:
        cost, run = self()
        if self.first_cost.isnan():
            self.first_cost.copy_(cost.detach())
        self._keep_if_best(cost)
        assert run.violation is not None
        values = {
            "train/error": run.error[1:].square().mean().sqrt(),
            "train/violation": run.violation[1:].max(),
            "train/converged": run.converged.double().mean(),
        }
        for name, weight in self.weights().items():
            values |= {f"{name}/{i}": x for i, x in enumerate(weight.diagonal()) if x > 0}
        # A Trainer passes on every epoch's values, and by default only every fiftieth step's.
        self.log_dict({name: x.detach() for name, x in values.items()}, on_step=False, on_epoch=True, batch_size=1)
        self.log("train/cost", cost.detach(), prog_bar=True, on_step=False, on_epoch=True, batch_size=1)
        return cost / self.first_cost.abs() if self.first_cost else cost

    def validation_step(self, batch: int) -> None:
        self.log("validation/cost", self(self._validation)[0], batch_size=1)

    @torch.no_grad()
    def on_train_end(self) -> None:
        self._keep_if_best(self()[0])
        self.run = self(best=True)[1]
        warn_of_broken_limits(self.run, self.limit_size)
