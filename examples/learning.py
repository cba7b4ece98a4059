"""Learn a nonlinear tank from a noisy log, and let the model run freely over rows that it has not seen."""

import torch

import torchznn as tz

torch.manual_seed(0)
tank = tz.Plant(lambda level, pump: pump - level * (1 + level**2), outputs=1, inputs=1, dt=0.2)
pump = 2 * torch.rand(40, 1, dtype=torch.float64).repeat_interleave(10, 0)
level = tank.simulate([[0.5]], pump)
log = tz.Recording(y=level + 0.005 * torch.randn_like(level), u=pump, dt=0.2)

model = tz.fit(log[:280], progress=False)

print(model.report)
model.predict(log[280:]).plot().savefig("learning.png")
