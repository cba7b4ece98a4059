"""Small models that the controller's tests share."""

import torch

import torchznn as tz
from torchznn.learning.models.stepper import Stepper


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def ones(*shape):
    return torch.ones(*shape, dtype=torch.float64)


def lag(gain=1.0, dt=0.2):
    return tz.Plant(lambda y, u: gain * u - y, 1, 1, dt)


def tank():
    return tz.Plant(lambda level, pump: 0.02 * pump - 0.03 * level.sqrt(), 1, 1, 5.0)


class Linear(Stepper):
    def __init__(self, A, B, lags=1, input_lags=1):
        super().__init__(len(A), B.shape[1] // input_lags, 1.0, lags, input_lags)
        self.register_buffer("matrix", torch.cat([A, B], 1))

    def advance(self, y, u):
        return torch.cat([y.flatten(-2), u.flatten(-2)], -1) @ self.matrix.T


class Arx(Stepper):
    """Coefficients are given oldest first."""

    def __init__(self, a, b, feedthrough=False, bias=0.0):
        super().__init__(1, 1, 1.0, len(a), len(b), feedthrough)
        self.a, self.b, self.bias = ones(1).new_tensor(a), ones(1).new_tensor(b), bias

    def advance(self, y, u):
        return self.a @ y + self.b @ u + self.bias


def network(kind=tz.ETUNI, inputs=2, **structure):
    model = kind(outputs=2, inputs=inputs, dt=0.1, **{"hidden": 6, **structure}).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(0.4 * torch.randn_like(weight))
    return model
