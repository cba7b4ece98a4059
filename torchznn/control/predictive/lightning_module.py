"""The closed loop as a LightningModule."""

from typing import Any

from lightning import LightningModule

from torchznn.control.predictive.controller import PredictiveController
from torchznn.control.predictive.loop import Loop
from torchznn.control.predictive.results import ControlRun
from torchznn.learning.models.stepper import Stepper


class ControlModule(LightningModule):
    """Runs `closed_loop` under `Trainer.fit`: each batch is one control step, and the whole run is one epoch.

    It logs `control/cost`, `control/iterations`, `control/u<i>` and `error/tracking`; of a batch of plants, the
    worst, and the first one's inputs. Afterwards `run` holds the `ControlRun`.

    Args:
        plant: as for `closed_loop`.
        controller: as for `closed_loop`.
        *arguments: its `y0`, `reference` and `u_guess`.
        **options: its `u_previous`, `disturbance` and `noise`.

    >>> from lightning import Trainer
    >>> plant = tz.Plant(lambda y, u: u - y, outputs=1, inputs=1, dt=0.2)
    >>> module = tz.control.predictive.ControlModule(plant, tz.PredictiveController(plant, 5), [0.0], torch.ones(6, 1))
    >>> Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module)
    >>> module.run.y.shape
    torch.Size([6, 1])
    """

    run: ControlRun

    def __init__(self, plant: Stepper, controller: PredictiveController, *arguments: Any, **options: Any) -> None:
        super().__init__()
        self.plant, self.controller, self.automatic_optimization = plant, controller, False
        self._arguments, self._options = arguments, options
        # Wrong arguments are refused here, before a Trainer has started.
        self._loop = Loop(plant, controller, *arguments, **options)

    @property
    def progress(self) -> float:
        """The share of the run that is done."""
        return self._loop.progress

    def configure_optimizers(self) -> None:
        """The controller is the optimiser, and no weight changes."""

    def train_dataloader(self) -> range:
        return range(self._loop.steps)

    def on_train_epoch_start(self) -> None:
        # The Trainer may have moved the models.
        self._loop = Loop(self.plant, self.controller, *self._arguments, **self._options)

    def training_step(self, batch: int) -> None:
        plan = self._loop.advance()
        iterations = plan.iterations if isinstance(plan.iterations, int) else plan.iterations.max()
        inputs = plan.u.reshape(-1, plan.u.shape[-1])[0].tolist()
        values = {"control/cost": float(plan.cost.max()), "control/iterations": float(iterations)}
        values |= {f"control/u{i}": value for i, value in enumerate(inputs)}
        self.log_dict(values, batch_size=1)
        self.log("error/tracking", self._loop.error, prog_bar=True, batch_size=1)

    def on_train_epoch_end(self) -> None:
        self.run = self._loop.result()
        self.trainer.should_stop = True
