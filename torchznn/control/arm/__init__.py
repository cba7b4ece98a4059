"""Robot arms that follow paths under minimum-velocity-norm control."""

from torchznn.control.arm.arm import Arm
from torchznn.control.arm.chain import Joint
from torchznn.control.arm.motion import Motion
from torchznn.control.arm.networks import Network
from torchznn.control.arm.paths import Circle, Waypoints

__all__ = ["Arm", "Circle", "Joint", "Motion", "Network", "Waypoints"]
