"""Cascaded Tanks with known physics: Torricelli's law, a leak and an overflow. Give the folder with the file."""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import torchznn as tz
from benchmarks.common import report, setup
from benchmarks.learning_sets import tanks

BRIM = 10.0
# What stands above the brim runs off at this rate, in 1/s.
SPILL = 0.25


class Tanks(nn.Module):
    """A pump fills the upper tank, which drains into the lower one. A share of what overflows lands there too."""

    def __init__(self) -> None:
        super().__init__()
        guesses = {"pump": 0.04, "drains": [0.05, 0.05], "leaks": [0.0, 0.0], "area": 1.0, "caught": 0.5, "zero": 0.0}
        for name, value in guesses.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value, dtype=torch.float64)))

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        heights = x - torch.stack([0 * self.zero, self.zero])
        outflow = self.drains * heights.clamp_min(1e-6).sqrt() + self.leaks * heights
        overflow = SPILL * (x - BRIM).clamp_min(0)
        into_lower = self.area * (outflow[..., 0] + self.caught * overflow[..., 0])
        return torch.stack([self.pump * u[..., 0], into_lower], -1) - outflow - overflow


def main() -> None:
    setup(__doc__)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    benchmark = tanks(parser.parse_known_args()[0].folder)
    plant = tz.Plant(Tanks(), 1, 1, 4.0, states=2, measure=lambda x: x[..., 1:].clamp_max(BRIM), x0=[5.0, 5.0])
    begun = time.process_time()
    tz.fit(benchmark.training, plant)
    seconds = time.process_time() - begun
    error = float(plant.predict(benchmark.tests[""], benchmark.start).rmse)
    report("Cascaded Tanks with known physics", ["test RMSE (V)", "CPU seconds"], [(error, seconds)])


if __name__ == "__main__":
    main()
