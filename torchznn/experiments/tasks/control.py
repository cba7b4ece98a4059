"""train.py's control runs: a closed loop under a Trainer."""

import warnings
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from torchznn.control.predictive import ControlRun, PredictiveController
from torchznn.core.errors import InputError
from torchznn.core.io.files import atomic
from torchznn.core.tensors import as_tensor, count
from torchznn.experiments.runtime.config import build
from torchznn.experiments.runtime.run_folder import Metrics, Run
from torchznn.experiments.tasks.learning import plain
from torchznn.learning.data.recording import Recording
from torchznn.learning.models.stepper import Stepper, as_rows
from torchznn.learning.storage import load_model


def fly(run: Run, name: str, *arguments: Any, **options: Any) -> ControlRun:
    """`tz.closed_loop` under a Trainer, whose curves go to the run's folder `name`."""
    from torchznn.control.predictive import ControlModule
    from torchznn.experiments.runtime.trainer import Progress, quiet_trainer

    module = ControlModule(*arguments, **options)
    with quiet_trainer(run, run.folder / name, [Progress(run, name or "Controlling")], {"max_epochs": 1}) as trainer:
        trainer.fit(module)
    flight = module.run
    if unfinished := int((~flight.converged).sum()):
        warnings.warn(
            f"{name or 'control'}: {unfinished} of {flight.converged.numel()} plans did not converge; their inputs are "
            "inside the bounds. Raise controller.max_iterations or controller.move_weight.",
            stacklevel=2,
        )
    return flight


def control(config: DictConfig, run: Run) -> Metrics:
    """Control `config.plant`, or else the model itself, with the model in `config.checkpoint`."""
    settings = plain(config)
    model = load_model(config.checkpoint).to(run.device)
    controller: PredictiveController = build(config.controller, model=model)
    plant = model
    if settings["plant"] is not None:
        plant = build(config.plant) if isinstance(settings["plant"], dict) else load_model(config.plant)
    reference = _reference(settings, model, run)
    noise = as_tensor(settings["measurement_noise"], "measurement_noise", torch.float64, run.device)
    if noise.shape not in ((), (model.outputs,)):
        raise InputError(
            f"measurement_noise must be a number, or one for each of the {model.outputs} outputs; got {noise.tolist()}."
        )
    flight = fly(
        run,
        "",
        plant,
        controller,
        reference[0] if settings["y0"] is None else settings["y0"],
        reference,
        u_previous=settings["u0"],
        disturbance=settings["disturbance"],
        noise=noise * torch.randn_like(reference),
    )
    run.save("control", flight)
    run.figure("control", flight.plot())
    with atomic(run.folder / "control.csv") as scratch:
        flight.to_pandas().to_csv(scratch)
    return {
        "tracking_rmse": float(flight.error[1:].square().mean().sqrt()),
        "final_error": float(flight.error[-1].max()),
        "converged_share": float(flight.converged.double().mean()),
        "median_step_seconds": float(flight.seconds.median()),
        "worst_step_seconds": float(flight.seconds.max()),
    }


def _reference(settings: dict[str, Any], model: Stepper, run: Run) -> Tensor:
    """Set points that each hold for `hold` samples, or the outputs' columns of a file with a row for each sample."""
    source = settings["reference"]
    if not isinstance(source, str):
        points = as_rows(source, "reference", model.outputs, torch.float64, run.device)
        return torch.cat([points[:1], points.repeat_interleave(count(settings["hold"], "hold"), 0)])
    report = getattr(model, "report", None)
    columns = settings["columns"]
    columns = (report.output_names if report else list(range(model.outputs))) if columns is None else columns
    recording = Recording.read(source, outputs=columns, time=settings["time"], dt=model.dt)
    if not recording.y.isfinite().all():
        raise InputError(f"{source} has gaps or empty cells, and a reference needs a value at every sample.")
    return recording.y.to(run.device)
