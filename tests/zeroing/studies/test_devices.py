"""Laws, problems, recurrences and studies give on an accelerator what they give on the CPU."""

import numpy as np
import pytest
import torch

import torchznn as tz

A = [["2 + sin(t)", 0.5], [0.5, "1 - t"]]
MODELS = {
    "custom": lambda: tz.ZNN(tz.Inverse(A), law=tz.laws.Custom(lambda t, E, z: (-5 * E / (1 + E.norm()) - z, E), 1)),
    "harmonic": lambda: tz.GetzMarsden(tz.Inverse(A), law=tz.laws.Harmonic(), noise=0.1),
    "prescribed time": lambda: tz.ZNN(tz.Inverse(A), law=tz.laws.PrescribedTime(0.1)),
    "inequality": lambda: tz.PDNN(tz.Inequality(A, [-1, 1])),
    "minimize": lambda: tz.ZNN(tz.Minimize(lambda t, x: (x - t).cosh().sum(), 2, lambda t, x: x[0] - 2 * x[1])),
    "eigen": lambda: tz.ZNN(tz.Eigen(A)),
    "unknowns": lambda: tz.ZNN(tz.Equation(lambda t, a, b: (a - t, b * b - 2), unknowns={"a": (), "b": 2})),
    "discrete": lambda: tz.Discrete(tz.ZNN(tz.Inverse(A)), 0.02),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_study_on_an_accelerator(name, accelerator):
    measure = "residual" if name in ("unknowns", "minimize") else "distance"
    here, there = (
        tz.compare({name: MODELS[name]().to(device)}, None, [0.0, 0.2], measure=measure, rtol=1e-6)
        for device in ("cpu", accelerator)
    )
    assert there.solutions[name, ""].y.device.type == torch.device(accelerator).type
    assert np.allclose(here.errors[0][0], there.errors[0][0], atol=1e-5)
