"""`tz.fit`: from data to a trained model."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchznn.core.errors import InputError
from torchznn.learning.conclusion import conclude, copy_into
from torchznn.learning.models.file_format import KEY
from torchznn.learning.models.model import Model
from torchznn.learning.models.one_step import ETUNI
from torchznn.learning.preparation import prepare
from torchznn.learning.storage import read_checkpoint
from torchznn.learning.training.course import Training

if TYPE_CHECKING:
    import lightning


def fit(
    data: Any,
    model: Model | Callable[..., Model] | None = None,
    *,
    validation: Any = None,
    progress: bool = True,
    trainer: "lightning.Trainer | None" = None,
    resume: Any = None,
    **settings: Any,
) -> Any:
    """Learn a plant: minimise the mean squared error of its free run.

    With no model, linear models and networks with hidden states, on several time scales, and an `ETUNI` are compared
    by their free run on held-out rows, and the winner is fitted on all rows. `model.report` lists them. The model
    takes the log's own samples, and comes back with its weights frozen.

    Args:
        data: a `Recording`, a list of them, or a pair (y, u) of records (T, *batch, n), as `Plant.sample` gives.
        model: a model, which is trained as it is built, in place; of a `Plant`, the parameters that ask for a
            gradient. Or a class, to be sized from the data: its lags or states, dead time, limits and neurons.
            Where the default network gains nothing over a linear model, that is what comes back.
        validation: data like `data`, on which the free run is judged and training stops early.
        progress: show a bar on a terminal, and the report at the end, on standard error.
        trainer: a `lightning.Trainer` to run under, for logs, checkpoints or several processes.
        resume: a checkpoint of that trainer, from the same data and settings.
        **settings: with a class, any of its arguments, such as `lags=2`. Without a model, `dt`, `delay`, `limits`
            and `feedthrough` hold for all candidates, `states` means a `StateSpace`, and any other an `ETUNI`. And:

            - seed: fixes the first weights and the windows (0).
            - optimizer: "lm" (Levenberg-Marquardt), "ekf" (extended Kalman filter) or "adam".
            - approach: "indirect" fits through the stepping rule; "direct" fits the network to derivatives.
            - field: for the direct approach, a known dy/dt(y, u) that gives the targets.
            - windows: the window length of each stage; [1] is training on the one-step error.
            - epochs: the most in a stage. An epoch is one step of "lm", or one pass of the others.
            - members: the number of fits to average, in a network that many times as wide; with hidden states, up to 4.
            - rows: the errors in a stage, drawn from all over the data (12,000); None takes all.
            - regularize: whether "lm" penalises weights by the evidence (True).
            - tolerance: a stage of "lm" ends when 6 steps, or 30 of a lone stage, change the loss by less (0.005).
            - patience: a stage ends after ten times this many epochs without a better validation error (5).
            - learning_rate: for "adam" (0.02).
            - batch_size: the rows in a batch of "ekf" or "adam" (64).
            - warm_start: adapt a fitted model to new rows, and keep what they say nothing about (False).
            - keep_glitches: train on samples that look like glitches too (False).

    >>> plant = tz.Plant(lambda y, u: u - y - y**3, outputs=1, inputs=1, dt=0.2)
    >>> u = torch.randn(30, 1, dtype=torch.float64).repeat_interleave(4, 0)
    >>> data = tz.Recording(y=plant.simulate([[0.0]], u), u=u, dt=0.2)
    >>> report = tz.fit(data, lags=1, members=1, progress=False).report
    >>> bool(report.rmse["training"] < report.linear_rmse["training"] / 10)
    True
    """
    if resume is not None and trainer is None:
        raise InputError("resume takes the checkpoint of a trainer; give trainer=lightning.Trainer(...) too.")
    training = prepare_resumed(data, model, validation, resume, **settings)
    if trainer is not None:
        from torchznn.learning.training.lightning_module import IntegratorModule

        IntegratorModule(training).run(trainer, resume)
    else:
        _run(training, progress)
    fitted = conclude(training)
    if progress:
        sys.stderr.write(f"{fitted.report}\n")
    return copy_into(model, fitted) if isinstance(model, Model) else fitted


def prepare_resumed(data: Any, model: Any, validation: Any, resume: Any, **settings: Any) -> Training:
    """`prepare`, for the fit that wrote the checkpoint `resume` if there is one."""
    if resume is not None and read_checkpoint(resume)[KEY]["version"] == 1:
        # Such a fit made no search, and took every sample.
        model, settings = model or ETUNI, {**settings, "keep_glitches": True}
    return prepare(data, model, validation, **settings)


def _run(training: Training, progress: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    optimizer = training.build_optimizer()
    with Progress(console=Console(stderr=True), transient=True, disable=not (progress and sys.stderr.isatty())) as bar:
        task = bar.add_task("Fitting", total=1.0)
        while not training.finished:
            training.epoch(optimizer)
            bar.update(task, completed=training.progress)
