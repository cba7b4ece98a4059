"""Robot arms that follow paths under minimum-velocity-norm control."""

from torchznn.control.arm.arm import Arm
from torchznn.control.arm.geometry.joints import Joint
from torchznn.control.arm.geometry.spheres import Spheres
from torchznn.control.arm.motion import Motion
from torchznn.control.arm.paths import Circle, Waypoints
from torchznn.control.arm.servo.estimator import Network

__all__ = ["Arm", "Circle", "Joint", "Motion", "Network", "Spheres", "Waypoints"]
