"""The settings of a fit, checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchznn.core.errors import InputError
from torchznn.core.tensors import choice, count, positive
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.multistage import Instantaneous
from torchznn.learning.training.objectives import Field
from torchznn.learning.training.optimizers import ExtendedKalman, LevenbergMarquardt

# Epochs in a stage: where there are several stages, and where there is one.
_EPOCHS = {"lm": (40, 400), "ekf": (10, 100), "adam": (50, 1000)}


@dataclass
class Options:
    """The training arguments of `tz.fit`, which describes them."""

    seed: int = 0
    optimizer: str = "lm"
    approach: str = "indirect"
    windows: Sequence[int] | None = None
    epochs: int | None = None
    members: int = 1
    rows: int | None = 12_000
    regularize: bool = True
    patience: int = 5
    tolerance: float = 0.005
    learning_rate: float = 0.02
    batch_size: int = 64
    warm_start: bool = False
    keep_glitches: bool = False
    field: Field | None = None

    def __post_init__(self) -> None:
        self.seed = count(self.seed, "seed", 0)
        self.optimizer = choice(self.optimizer, "optimizer", _EPOCHS)
        self.approach = choice(self.approach, "approach", ("indirect", "direct"))
        for name in ("members", "patience", "batch_size"):
            setattr(self, name, count(getattr(self, name), name))
        self.epochs = None if self.epochs is None else count(self.epochs, "epochs")
        self.rows = None if self.rows is None else count(self.rows, "rows", 100)
        self.tolerance = positive(self.tolerance, "tolerance", zero=True)
        self.learning_rate = positive(self.learning_rate, "learning_rate")
        if self.windows is not None:
            lengths = self.windows if isinstance(self.windows, Sequence) and len(self.windows) else [self.windows]
            self.windows = [count(length, "Each of the windows") for length in lengths]

    def require_fit(self, model: NeuralIntegrator) -> None:
        """Raise where the options and the model do not go together."""
        if self.members > 1 and (not model.shallow or self.warm_start):
            raise InputError("members above 1 need an MLP with one hidden layer, and no warm_start.")
        if self.windows is not None and (self.approach == "direct" or model.ahead > 1):
            raise InputError("The direct approach, which ahead > 1 also takes, runs no simulation; leave out windows.")
        if self.field is not None and not (
            self.approach == "direct" and isinstance(model, Instantaneous) and model.has_field
        ):
            raise InputError(
                'field gives derivative targets: it needs approach="direct" and a one-lag RKNN, ABNN or PCNN.'
            )

    def epochs_for(self, stages: int) -> int:
        return self.epochs or _EPOCHS[self.optimizer][stages == 1]

    def build(self, weights: Sequence[Tensor]) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(weights, self.learning_rate)
        return LevenbergMarquardt(weights) if self.optimizer == "lm" else ExtendedKalman(weights)
