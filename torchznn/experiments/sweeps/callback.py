"""Sweeps on any launcher. Each job leaves its outcome in a file, and the parent process gathers them at the end."""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf

from torchznn.core.errors import InputError, TorchZNNError
from torchznn.experiments.runtime.overrides import explain
from torchznn.experiments.sweeps.outcome import OUTCOMES, Outcome, settings_of, sweep_folder
from torchznn.experiments.sweeps.summary import summarise


def launcher(setup: Any) -> str:
    """basic, joblib, local or slurm, from Hydra's own config."""
    return str(setup.launcher._target_).rpartition(".")[2].removesuffix("Launcher").lower()


class Sweep(Callback):
    """Hydra's callback at the start of a sweep: it names the jobs' folders and prepares the launcher."""

    current: ClassVar["Sweep | None"] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        setup = config.hydra
        self.folder, self.patches = sweep_folder(setup), contextlib.ExitStack()
        listed = [f"{key}={values}" for key, values in (setup.sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create().parse_overrides([*listed, *setup.overrides.task])
        self.varied = varied = list(dict.fromkeys(item.key_or_group for item in parsed if item.is_sweep_override()))
        groups = set(setup.runtime.choices)

        def job_folder(number: int, overrides: Sequence[str]) -> str:
            values = {key: value for key, value in settings_of(overrides).items() if key in varied}
            parts = [x if key in groups else f"{key.rpartition('.')[2]}-{Path(x).name}" for key, x in values.items()]
            return re.sub(r"[^\w.+-]+", "_", "_".join([str(number), *parts]), flags=re.A)[:80].rstrip("._")

        # Launchers carry resolvers over to their workers.
        OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)
        shutil.rmtree(self.folder / OUTCOMES, ignore_errors=True)
        if launcher(setup) == "local" and setup.sweeper.get("max_batch_size", 0) is None:
            # submitit would start every job at once, each with a thread for each core.
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
            setup.sweeper.max_batch_size = cores
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        if launcher(setup) in ("local", "slurm"):
            self._outlive_lost_jobs()
        if setup.sweeper._target_.endswith(".BasicSweeper"):
            self._set_aside_illegal_jobs(str(setup.job.config_name))
        Sweep.current = self

    def _set_aside_illegal_jobs(self, command: str) -> None:
        """Count a job whose settings do not compose as failed, where Hydra would refuse the jobs beside it too."""
        validate = Sweeper.validate_batch_is_legal

        def sift(sweeper: Any, batch: list[list[str]]) -> None:
            # The first call sifts every batch. The sweeper goes on to launch `batch`, so that changes in place.
            if sweeper.batch_index > 1:
                return
            legal, illegal = [], []
            for job in (job for jobs in sweeper.overrides for job in jobs):
                try:
                    validate(sweeper, [job])
                    legal.append(job)
                except HydraException as error:
                    illegal.append((job, explain(error, command, job)))
            if not legal:
                raise InputError(illegal[0][1])
            batch[:], *sweeper.overrides[1:] = sweeper.split_overrides_to_chunks(legal, sweeper.max_batch_size)
            for number, (job, message) in enumerate(illegal, len(legal)):
                Outcome(number, settings_of(job), error=message).write(self.folder)
                print(f"Job {number} will not run: {message}", file=sys.stderr)

        self.patches.enter_context(mock.patch.object(Sweeper, "validate_batch_is_legal", sift))

    def _outlive_lost_jobs(self) -> None:
        """Have submitit report each job as it ends, and go on waiting for the others when one is killed."""
        import submitit

        results, numbers = submitit.Job.results, iter(range(2**31))

        def patient(job: Any) -> list[JobReturn]:
            # The launcher asks for the results in the order of the jobs' numbers.
            number = next(numbers)
            try:
                return results(job)
            except submitit.core.utils.UncompletedJobError:
                lost = Outcome.read(self.folder, number)
                lost.error = f"{Outcome.error} Its log is in {job.paths.folder}."
                lost.write(self.folder)
                return [JobReturn(status=JobStatus.COMPLETED, _return_value=math.nan)]
            finally:
                print(Outcome.read(self.folder, number).line(), flush=True)

        self.patches.enter_context(mock.patch.object(submitit.Job, "results", patient))


@contextlib.contextmanager
def summarised() -> Iterator[None]:
    """End a sweep that starts inside, however it ends, with its table and its figure. Raise if a job failed."""
    Sweep.current = None
    outcomes: list[Outcome] = []
    try:
        yield
    finally:
        if sweep := Sweep.current:
            sweep.patches.close()
            found = [Outcome.read(sweep.folder, file.stem) for file in (sweep.folder / OUTCOMES).glob("*.json")]
            if outcomes := sorted(found, key=lambda outcome: outcome.job):
                summarise(outcomes, sweep.varied, sweep.folder)
    if failed := sum(outcome.error is not None for outcome in outcomes):
        raise TorchZNNError(f"{failed} of {len(outcomes)} jobs failed.")
