"""The stages of a neural integrator's fit: windows of growing length, and when a stage or a member ends."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchznn.learning.data.windows import Windows
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.training.options import Options
from torchznn.learning.training.scoring import LONGEST_RUN

_OVERLAP = 4
# Shorter windows only prepare for the longer ones, so they take fewer rows and never end a fit.
_FIRST_TO_COUNT = 16
_LOOK_BACK = 6
#: `patience` counts spans of this many epochs.
_PATIENCE_EPOCHS = 10
_WARM_LENGTH, _WARM_EPOCHS = 256, 20
# Longer windows have nothing more to show once the free run is within this factor of the windows' error, and the
# last stage has left more than this share of it.
_SETTLED_RATIO, _SETTLED_SHARE = 1.25, 0.9


@dataclass
class State:
    """Where a fit stands. Released checkpoints hold these fields."""

    member: int = 0
    stage: int = 0
    #: The loss after each epoch of this stage, and the free runs within it.
    losses: list[float] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    #: This stage's weight on each output.
    weight: Tensor | None = None
    precision: Tensor | None = None
    noise: float = 0.0
    #: The best weights of each member so far, their free run, and the stage that gave the current member's.
    best: list[Tensor] = dataclasses.field(default_factory=list)
    best_scores: list[float] = dataclasses.field(default_factory=list)
    best_stage: int = 0
    #: The current member's best free run before this stage.
    earlier: float = math.inf


class Schedule:
    """The window `lengths` of the stages, and the most `epochs` in each."""

    def __init__(self, model: NeuralIntegrator, records: Windows, options: Options) -> None:
        self.options, self.history, self.outputs = options, model.history, model.outputs
        self.linear = model.settings["hidden"] == [0]
        self.usable = int(records.usable(model.history).sum())
        self.lengths = self._lengths(model, records.typical_length(model.history))
        warm = options.warm_start and options.optimizer == "lm"
        self.epochs = options.epochs or (_WARM_EPOCHS if warm else options.epochs_for(len(self.lengths)))

    def _lengths(self, model: NeuralIntegrator, typical: int) -> list[int]:
        options = self.options
        if options.approach == "direct" or model.ahead > 1:
            return [model.ahead]
        if options.windows is not None:
            return [min(length, typical) for length in options.windows]
        if options.warm_start:
            return [min(typical, _WARM_LENGTH)]
        # A window needs others beside it: half of a single record, or all of one among many.
        longest = min(typical, self.usable // 2, LONGEST_RUN)
        powers = [4**i for i in range(7) if 1.5 * 4**i <= longest]
        return [*powers, longest]

    def generator(self, state: State, *key: int) -> torch.Generator:
        """Random numbers that depend on the seed, the member and the key alone, so that a resumed fit repeats them."""
        seed = np.random.SeedSequence([self.options.seed, state.member, *key]).generate_state(1)[0]
        return torch.Generator().manual_seed(int(seed))

    def starts(self, records: Windows, state: State) -> Tensor:
        """The windows of this member's stage."""
        length = self.lengths[state.stage]
        wanted = self.usable if self.options.rows is None else self.options.rows // self.outputs
        if self.options.windows is None and length < min(_FIRST_TO_COUNT, self.lengths[-1]):
            wanted //= 3
        rows = max(min(wanted, _OVERLAP * self.usable), 4 * length)
        # Peaks would only bias a linear model, which cannot bend to them.
        peaks = 1.5 * rows < self.usable and not self.linear
        draw = records.starts_with_peaks if peaks else records.starts
        return draw(self.history, length, rows, self.generator(state, 1, state.stage))

    def stage_is_over(self, state: State) -> bool:
        losses = state.losses
        if len(losses) >= self.epochs or not math.isfinite(losses[-1]):
            return True
        waited = len(state.scores) - 1 - state.scores.index(min(state.scores)) if state.scores else 0
        if waited >= _PATIENCE_EPOCHS * self.options.patience:
            return True
        # A lone stage has no later one to get it off a plateau.
        span = _LOOK_BACK * (1 if len(self.lengths) > 1 else 5)
        if self.options.optimizer != "lm" or len(losses) <= (1 if state.stage else 2) * span:
            return False
        return max(losses[-span:]) - min(losses[-span:]) <= self.options.tolerance * losses[-1]

    def after_stage(self, state: State, error: float, free_run: Callable[[], float]) -> State:
        """The state at the start of the next stage or member, given the errors of the windows and of the free run."""
        done = state.stage + 1 == len(self.lengths) or not math.isfinite(error)
        if self.options.windows is None and not done and self.lengths[state.stage] >= _FIRST_TO_COUNT:
            settled = free_run() < _SETTLED_RATIO * error and state.best_scores[-1] > _SETTLED_SHARE * state.earlier
            twice_worse = state.stage >= max(state.best_stage, 2) + 2
            done = settled or twice_worse
        member, stage = (state.member + 1, 0) if done else (state.member, state.stage + 1)
        return dataclasses.replace(
            state, member=member, stage=stage, losses=[], scores=[], earlier=state.best_scores[-1]
        )
