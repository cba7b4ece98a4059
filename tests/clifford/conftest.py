from pathlib import Path

import pytest
import torch
import yaml

import torchznn as tz

SCALES = {
    "real": {"leakage_delay": 0.6, "delay": "0.8 * abs(sin(t))", "max_delay": 0.8},
    "discrete": {
        "leakage_delay": 0.7,
        "delay": lambda t: 0.9 * t.cos().abs(),
        "max_delay": 0.9,
        "timescale": tz.TimeScale.discrete(0.1),
    },
}
SCALES["hybrid"] = {**SCALES["real"], "timescale": tz.TimeScale.intervals([(0, 0.6), 0.7, 0.8, 0.9], period=1)}


@pytest.fixture
def example():
    """Builds an example pair: example("chaotic", "discrete", k1=7, kernel=...)."""

    def build(name="chaotic", scale="real", **changes):
        data = yaml.safe_load((Path(__file__).parents[2] / f"conf/experiment/clifford_{name}.yaml").read_text())
        gains = [changes.pop(key, data["network"][key]) for key in ("k1", "k2", "k3", "k4")]
        settings = {key: data["network"][key] for key in "CABG"} | SCALES[scale]
        settings |= {"activation": lambda x: 0.5 * torch.tanh(x / 2), "lipschitz": 0.25}
        settings |= {"kernel": tz.ExponentialKernel(2.0), **changes}
        return tz.Synchronization(tz.CliffordHopfield(tz.Clifford(0, 3), **settings), *gains)

    return build


@pytest.fixture
def starts():
    k = torch.arange(16, dtype=torch.float64).view(2, 8)
    return k.cos(), k.sin()
