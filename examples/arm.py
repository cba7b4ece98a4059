"""Draw a circle with a redundant planar arm."""

import torch

import torchznn as tz
from torchznn.control.arm import Circle

arm = tz.Arm.planar([1.0, 0.8, 0.6])
posture = [0.3, 0.8, 0.9]
circle = Circle(arm.position(posture), radius=0.35, period=4.0)

motion = arm.track(circle, posture, torch.linspace(0, 4, 201))

print("Largest distance from the path:", float(motion.error.max()))
motion.plot().savefig("arm.png")
