import pytest

import torchznn as tz


@pytest.fixture
def robots(shared_data):
    """The Panda and the UR5, each with a start well inside its limits."""
    folder = shared_data / "robots"
    return {
        "panda": (tz.Arm.from_urdf(folder / "panda.urdf", "panda_hand_tcp"), [0, -0.6, 0, -2.2, 0, 1.7, 0.8]),
        "ur5": (tz.Arm.from_urdf(folder / "ur5_robot.urdf", "tool0"), [0.2, -1.3, 1.6, -1.8, -1.5, 0.3]),
    }
