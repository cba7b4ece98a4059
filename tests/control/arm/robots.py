"""Arms that need no file."""

import math

import torchznn as tz
from torchznn.control.arm import Joint

RIGHT = math.pi / 2
PUMA = {
    "d": [0.6718, 0, 0.15005, 0.4318, 0, 0],
    "a": [0, 0.4318, 0.0203, 0, 0, 0],
    "alpha": [RIGHT, 0, -RIGHT, RIGHT, -RIGHT, 0],
}
PUMA_START = [0.1, 0.7, -2.6, 0.2, 0.9, 0.3]
FIVE_START = [0.2, 0.9, -1.4, 0.4, 0.3]


def puma():
    return tz.Arm.from_dh(**PUMA)


def five_joints():
    """A turret, three joints in one plane, and a roll: its hand always points along that plane."""
    return tz.Arm.from_dh(d=[0.3, 0, 0, 0, 0.15], a=[0, 0.3, 0.25, 0, 0], alpha=[RIGHT, 0, 0, RIGHT, 0])


def mixed():
    """Revolute, prismatic and mimic joints on skew axes."""
    return tz.Arm(
        [
            Joint("a", xyz=(0.1, 0, 0.2), rpy=(0.1, 0.2, 0.3)),
            Joint("b", "prismatic", (0.2, 0.1, 0), axis=(1, 0, 0.3)),
            Joint("c", xyz=(0.3, 0, 0.1), axis=(0, 1, 0)),
            Joint("d", xyz=(0, 0.2, 0.2), axis=(1, 0, 0), mimic=("c", -0.5, 0.1)),
            Joint("e", xyz=(0.2, 0.1, 0), axis=(1, 1, 0)),
            Joint("f", "prismatic", (0.1, 0, 0.1), axis=(0, 1, 0)),
            Joint("g", xyz=(0.1, 0.1, 0), axis=(0, 1, 1)),
            Joint("tip", "fixed", (0.1, 0, 0.2), (0.4, 0, 0)),
        ]
    )
