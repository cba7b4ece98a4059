"""What lies under a mask is a filler. It is a gap where there is room for one, and is refused everywhere else."""

import numpy as np
import pytest

import torchznn as tz

MATRIX = np.ma.masked_equal([[2.0, 1.0], [1.0, -9999.0]], -9999)
VECTOR = np.ma.array([1.0, -1.0], mask=[False, True])
USES = {
    "a coefficient": lambda: tz.Inverse(MATRIX),
    "its rows": lambda: tz.Inverse(list(MATRIX)),
    "a function's value": lambda: tz.Inverse(lambda t: MATRIX).solution(0.0),
    "samples": lambda: tz.Sampled([0, 1], VECTOR),
    "a start": lambda: tz.solve(tz.ZNN(tz.Inverse(np.eye(2))), MATRIX, [0, 1]),
    "the tracker": lambda: tz.Tracker(dt=0.1).step(MATRIX),
    "an arm's target": lambda: tz.Arm().step(np.ones(3), VECTOR, 0.01),
    "weights": lambda: tz.DiscreteHopfield(MATRIX),
    "a state": lambda: tz.DiscreteHopfield(np.eye(2)).run(VECTOR),
    "a controller's reading": lambda: controller().step(VECTOR, np.zeros(2)),
    "a controller's reference": lambda: controller().step(np.zeros(2), VECTOR),
}


def controller():
    return tz.PredictiveController(tz.Plant(lambda y, u: u - y, outputs=2, inputs=2, dt=0.1), horizon=3)


@pytest.mark.parametrize("use", USES)
def test_a_masked_value_is_never_taken_for_a_number(use):
    with pytest.raises(tz.InputError, match="finite|sensor is missing"):
        USES[use]()


def test_an_empty_mask_changes_nothing():
    assert tz.Inverse(np.ma.array([[2.0]], mask=False)).solution(0.0).item() == 0.5
