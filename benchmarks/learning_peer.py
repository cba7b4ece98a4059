"""jax-sysid without tuning: the residual network and the settings of its README, with max(4, 2·ny) states."""

import contextlib
import io
from collections.abc import Callable

import numpy as np

import torchznn as tz

NEURONS = 5

#: The free run (T, ny) over a record, whose first state is estimated from that many rows.
Simulation = Callable[[tz.Recording, int], np.ndarray]


def fit(training: list[tz.Recording], seed: int) -> Simulation:
    import jax
    from jax_sysid.models import Model

    jax.config.update("jax_enable_x64", True)
    Y, U = ([getattr(record, name).numpy() for record in training] for name in "yu")
    (y_mean, y_spread), (u_mean, u_spread) = ((x.mean(0), x.std(0)) for x in map(np.concatenate, (Y, U)))
    outputs, inputs = len(y_mean), len(u_mean)
    states = max(4, 2 * outputs)

    @jax.jit
    def following(x: jax.Array, u: jax.Array, params: list[jax.Array]) -> jax.Array:
        A, B, W, on_inputs, V, bias, offset = params[:7]
        return A @ x + B @ u + V @ jax.nn.sigmoid(W @ x + on_inputs @ u + bias) + offset

    @jax.jit
    def readout(x: jax.Array, u: jax.Array, params: list[jax.Array]) -> jax.Array:
        C, W, V, bias, offset = params[7:]
        return C @ x + V @ jax.nn.sigmoid(W @ x + bias) + offset

    normal = np.random.default_rng(seed).normal
    weights = [
        0.5 * np.eye(states),
        normal(0, 0.1, (states, inputs)),
        normal(0, 0.1, (NEURONS, states)),
        normal(0, 0.5, (NEURONS, inputs)),
        normal(0, 0.5, (states, NEURONS)),
        np.zeros(NEURONS),
        np.zeros(states),
        normal(0, 0.1, (outputs, states)),
        normal(0, 0.5, (NEURONS, states)),
        normal(0, 0.5, (outputs, NEURONS)),
        np.zeros(NEURONS),
        np.zeros(outputs),
    ]
    model = Model(states, outputs, inputs, state_fcn=following, output_fcn=readout)
    model.init(params=weights)
    model.loss(rho_x0=1e-4, rho_th=1e-4)
    model.optimization(adam_epochs=1000, lbfgs_epochs=1000, iprint=-1)
    scaled = [(y - y_mean) / y_spread for y in Y], [(u - u_mean) / u_spread for u in U]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model.fit(*(scaled if len(Y) > 1 else (part[0] for part in scaled)))

    def simulate(record: tz.Recording, start: int) -> np.ndarray:
        y, u = (record.y.numpy() - y_mean) / y_spread, (record.u.numpy() - u_mean) / u_spread
        first = model.learn_x0(u[:start], y[:start], verbosity=False)
        return y_mean + y_spread * np.asarray(model.predict(first, u)[0])

    return simulate
