"""Heat an oven to two set points, within the limits of its heater and below a temperature that it must not pass."""

import torch

import torchznn as tz


def oven(temperature: torch.Tensor, power: torch.Tensor) -> torch.Tensor:
    return 0.5 * power - 0.004 * (temperature - 20) - 1e-5 * (temperature - 20) ** 2


plant = tz.Plant(oven, outputs=1, inputs=1, dt=10.0)
controller = tz.PredictiveController(
    plant, horizon=20, bounds=(0, 4), rate_bounds=(-0.5, 0.5), output_bounds=(None, 190)
)
reference = torch.tensor([[200.0]] * 50 + [[120.0]] * 50, dtype=torch.float64)

run = tz.closed_loop(plant, controller, [20.0], reference, u_previous=[0.0])

print("Highest temperature:", float(run.y.max()))
run.plot().savefig("control.png")
