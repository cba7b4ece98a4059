"""Telling the user when a controller takes its model beyond the training data."""

import math
import warnings

import numpy as np
import torch
from numpy import ndarray

from torchznn.control.predictive.optimizer.shooting import to_array
from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.stepper import Stepper
from torchznn.learning.models.training_range import RANGE_MARGIN, RangeWarning


class RangeWatch:
    """Warns once, when the input to be applied or the output that follows is outside the training range."""

    def __init__(self, model: Stepper) -> None:
        self.nu, self.active = model.inputs, isinstance(model, NeuralIntegrator)
        if isinstance(model, NeuralIntegrator):
            low, high = to_array(torch.cat([model.input_range, model.output_range], 1))
            margin = RANGE_MARGIN * (high - low)
            for i in model.settings["angles"]:
                # An angle that was seen all the way round has no range to leave.
                margin[i] = math.inf if high[i] - low[i] + 2 * margin[i] >= math.tau else margin[i]
            self.low, self.high = low - margin, high + margin

    def check(self, stage: ndarray) -> None:
        """Look at the first stage (B, nu + ny) of the plans."""
        if self.active and np.count_nonzero(outside := (stage < self.low) | (stage > self.high)):
            member, i = np.argwhere(outside)[0]
            channel, advice = (f"input {i}", "bounds") if i < self.nu else (f"output {i - self.nu}", "the reference")
            self.active = False
            warnings.warn(
                f"The {channel} goes to {stage[member, i]:.4g}, outside the model's training range, where its "
                f"predictions are guesses. Keep {advice} inside that range, or train on wider data.",
                RangeWarning,
                stacklevel=4,
            )
