"""The example networks' equation in jitcdde, written as its manual advises for speed. The tests use it too."""

import contextlib
import tempfile
import warnings
from typing import Any

import numpy as np
import symengine
from jitcdde import jitcdde, t, y

LEAKAGE, MAX_DELAY, KERNEL_RATE = 0.6, 0.8, 2.0


def compile_network(A: np.ndarray, B: np.ndarray, G: np.ndarray, flags: list[str] | None = None) -> Any:
    """x' = −x(t − 0.6) + A f(x) + B f(x(t − 0.8|sin t|)) + G v and v' = 2(f(x) − v), for real matrices."""
    n = len(A)
    now, then = (symengine.symbols(f"{name}:{n}") for name in ("now", "then"))
    delayed = t - MAX_DELAY * symengine.Abs(symengine.sin(t))
    helpers = [(now[j], symengine.tanh(y(j) / 2) / 2) for j in range(n)]
    helpers += [(then[j], symengine.tanh(y(j, delayed) / 2) / 2) for j in range(n)]
    inputs = [*now, *then, *(y(n + j) for j in range(n))]
    rates = [
        symengine.Add(-y(i, t - LEAKAGE), *(weight * value for weight, value in zip(row, inputs, strict=True)))
        for i, row in enumerate(np.hstack([A, B, G]).tolist())
    ]
    rates += [KERNEL_RATE * (now[j] - y(n + j)) for j in range(n)]
    return _compiled(rates, helpers, MAX_DELAY, flags)


def compile_real(A: np.ndarray, B: np.ndarray, delays: Any) -> Any:
    """x' = −x + A tanh x + B tanh x(t − delays), for one delay or a matrix of them."""
    n, delays = len(A), np.broadcast_to(delays, A.shape)
    now = symengine.symbols(f"now:{n}")
    helpers = [(now[j], symengine.tanh(y(j))) for j in range(n)]
    rates = [
        -y(i) + sum(A[i, j] * now[j] + B[i, j] * symengine.tanh(y(j, t - delays[i, j])) for j in range(n))
        for i in range(n)
    ]
    return _compiled(rates, helpers, delays.max(), None)


def _compiled(rates: list, helpers: list, max_delay: float, flags: list[str] | None) -> Any:
    solver = jitcdde(rates, helpers=helpers, automatic_anchor_helpers=True, verbose=False)
    # It builds with setuptools, which would read the pyproject.toml of the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        solver.compile_C(simplify=False, extra_compile_args=flags)
    solver.max_delay = max_delay
    return solver


def run(solver: Any, x0: np.ndarray, times: np.ndarray, tolerance: float) -> np.ndarray:
    """The states (T, n) from the constant history `x0`."""
    _restart(solver, np.concatenate([x0, np.tanh(x0 / 2) / 2]), tolerance)
    # Its step control cannot leave t = 0, where the delay vanishes.
    solver.integrate_blindly(1e-5, 5e-6)
    return _outputs(solver, x0, times)


def run_real(solver: Any, times: np.ndarray, starts: np.ndarray, tolerance: float) -> np.ndarray:
    """The states (T, 1, n) of `compile_real`'s network from the one constant history in `starts`."""
    _restart(solver, starts[0], tolerance)
    return _outputs(solver, starts[0], times)[:, None]


def _restart(solver: Any, past: np.ndarray, tolerance: float) -> None:
    solver.purge_past()
    solver.constant_past(past)
    solver.set_integration_parameters(
        rtol=tolerance, atol=tolerance, pws_rtol=tolerance, pws_atol=tolerance, first_step=1e-3, min_step=1e-14
    )
    solver.adjust_diff(1e-7)


def _outputs(solver: Any, x0: np.ndarray, times: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings():
        # It warns whenever a step has passed the next output time, which it then interpolates.
        warnings.simplefilter("ignore")
        return np.array([x0, *(solver.integrate(time)[: len(x0)] for time in times[1:])])
