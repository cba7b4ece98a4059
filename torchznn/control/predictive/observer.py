"""What the controller believes about the plant: its recent history, and the steady error of the model."""

import numpy as np
from numpy import ndarray

from torchznn.control.predictive.optimizer.shooting import Dynamics
from torchznn.control.predictive.steady_state import output_units


class Observer:
    """Keeps the `history` (B, P, nu + ny) that plans start from, and a constant `offset` (B, 1, ny) on each step.

    With the offset the model rests wherever the plant rests, which leaves no steady error. It acts on the state
    and not on the output, so that it also suits integrating and unstable plants. A one-lag model starts from the
    measurement itself. The differences of a lagged model would magnify the noise in measurements, so its outputs
    and the offset come from an extended Kalman filter. With an `adaptation` of 0 measurements are taken as they are.
    """

    def __init__(self, dynamics: Dynamics, history: ndarray, adaptation: float) -> None:
        self.dynamics, self.history, self.adaptation = dynamics, history, adaptation
        size, ny = len(history), dynamics.ny
        self.members, self.offset = np.arange(size), np.zeros((size, 1, ny))
        self.filtered = dynamics.model.output_lags > 1 and adaptation > 0
        if self.filtered:
            # The variance of the offset's change in a sample, over that of a measurement.
            self._drift = adaptation**4
            self._noise = output_units(dynamics.model) ** 2
            self._covariance = np.tile(np.diag(np.tile(self._noise, dynamics.past + 1)), (size, 1, 1))
            self._covariance[:, -ny:] *= self._drift

    def update(self, u: ndarray, y: ndarray) -> None:
        """Take in the measurement y (B, ny) that followed the input u (B, nu)."""
        d = self.dynamics
        path = np.concatenate([self.history, np.concatenate([u, y], 1)[:, None]], 1)
        if self.filtered:
            self._filter(path)
        elif self.adaptation:
            self.offset = self.offset + self.adaptation * self._surprise(path, d.advance(path, self.members))
        self.history = path[:, 1:]

    def _surprise(self, path: ndarray, values: ndarray) -> ndarray:
        # Beyond the model's limits nothing can be learned, and the offset would wind up.
        d = self.dynamics
        surprise = d.clamp(path[:, -1:, d.nu :]) - d.clamp(values + self.offset)
        return np.where(np.isfinite(surprise), surprise, 0.0)

    def _filter(self, path: ndarray) -> None:
        d, size = self.dynamics, len(path)
        ny, states = d.ny, d.past * d.ny
        values, jacobians, _ = d.linearize(path, self.members)
        if not np.isfinite(values.sum() + jacobians.sum()):
            return
        slopes = np.zeros((size, ny, (d.past + 1) * d.stage))
        slopes[..., d.start : d.start + d.width] = jacobians[:, 0]
        # The state is the outputs of the history, then the offset: a shift moves the offset onto the newest output.
        transition = np.tile(np.eye(states + ny, k=ny), (size, 1, 1))
        transition[:, -ny:, -ny:] = np.eye(ny)
        newest = slice(states - ny, states)
        transition[:, newest, :states] = slopes.reshape(size, ny, -1, d.stage)[:, :, :-1, d.nu :].reshape(size, ny, -1)
        covariance = transition @ self._covariance @ transition.swapaxes(1, 2)
        covariance[:, -ny:, -ny:] += np.diag(self._drift * self._noise)
        seen = covariance[:, newest]
        gain = np.linalg.solve(seen[..., newest] + np.diag(self._noise), seen)
        covariance = covariance - seen.swapaxes(1, 2) @ gain
        self._covariance = (covariance + covariance.swapaxes(1, 2)) / 2
        change = (self._surprise(path, values) @ gain).reshape(size, -1, ny)
        path[:, -1:, d.nu :] = d.clamp(values + self.offset)
        path[:, 1:, d.nu :] += change[:, :-1]
        self.offset = self.offset + change[:, -1:]
