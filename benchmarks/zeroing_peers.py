"""The benchmark problems, and the networks derived by hand for diffrax, SciPy and plain torchdiffeq."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchdiffeq
from scipy.integrate import solve_ivp

RTOL, ATOL = 1e-7, 1e-9
TIMES = np.linspace(0, 10, 201)


def waves(*shapes: tuple[int, int], shift: tuple[float, ...] = (0, 0, 0), seed: int = 0) -> list[np.ndarray]:
    """For each shape a pair (M0, M1) for M0 + sin(t)·M1, whose singular values stay between 0.7 and 3.3."""
    random, parts = np.random.default_rng(seed), []
    for shape, offset in zip(shapes, shift, strict=False):
        left, values, right = np.linalg.svd(random.normal(size=shape), full_matrices=False)
        swing = random.normal(size=shape)
        base = left * np.linspace(1, 3, len(values)) @ right + offset * np.eye(*shape)
        parts.append(np.stack([base, 0.3 * swing / np.linalg.norm(swing, 2)]))
    return parts


def jets(parts: Any, t: Any, lib: Any) -> list[Any]:
    sine, cosine = lib.sin(t), lib.cos(t)
    return [base + sine * swing for base, swing in parts] + [cosine * swing for _, swing in parts]


def gznn_right_side(A: Any, B: Any, C: Any, dA: Any, dB: Any, dC: Any, Y: Any, gain: Any) -> Any:
    """r in AᵀA Y' CCᵀ = r."""
    YC = Y @ C
    R = A @ YC - B
    return -(A.T @ (gain * R + dA @ YC + A @ (Y @ dC) - dB) + dA.T @ R) @ C.T - A.T @ R @ dC.T


def gznn_start(parts: Any) -> np.ndarray:
    A, B, C = (base for base, _ in parts)
    return A.T @ np.eye(*B.shape) @ C.T


def gznn_torchdiffeq(parts: Any, gain: float) -> np.ndarray:
    pairs = [tuple(torch.from_numpy(part)) for part in parts]

    def field(t: torch.Tensor, Y: torch.Tensor) -> torch.Tensor:
        A, _, C, *_ = values = jets(pairs, t, torch)
        r = gznn_right_side(*values, Y, gain)
        return torch.linalg.solve(C @ C.T, torch.linalg.solve(A.T @ A, r), left=False)

    start, times = torch.from_numpy(gznn_start(parts)), torch.from_numpy(TIMES)
    return torchdiffeq.odeint(field, start, times, rtol=RTOL, atol=ATOL).numpy()


def gznn_mass_matrix(parts: Any, gain: float) -> np.ndarray:
    """The paper's method: W vec(Y') = vec(r) with W = CCᵀ ⊗ AᵀA."""
    start = gznn_start(parts)

    def field(t: float, y: np.ndarray) -> np.ndarray:
        A, _, C, *_ = values = jets(parts, t, np)
        r = gznn_right_side(*values, y.reshape(start.shape), gain)
        return np.linalg.solve(np.kron(A.T @ A, C @ C.T), r.ravel())

    return solve_ivp(field, TIMES[[0, -1]], start.ravel(), t_eval=TIMES, rtol=RTOL, atol=ATOL).y.T.reshape(
        -1, *start.shape
    )


def under_diffrax(field: Callable[..., Any], solver: str) -> Callable[..., Any]:
    """(parts, start, gain) ↦ the unknown at the benchmark's times, for field(t, state, parts, gain)."""
    import diffrax

    def run(parts: Any, start: Any, gain: Any) -> Any:
        states = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, arguments: field(t, state, *arguments)),
            getattr(diffrax, solver)(),
            TIMES[0],
            TIMES[-1],
            None,
            start,
            args=(parts, gain),
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=RTOL, atol=ATOL),
            max_steps=100_000,
        ).ys
        return states[0] if isinstance(states, tuple) else states

    return run


def compiled(run: Callable[..., Any], *arguments: Any) -> Callable[[], np.ndarray]:
    """The first call compiles it."""
    import jax

    jax.config.update("jax_enable_x64", True)
    fast, placed = jax.jit(run), jax.device_put(arguments)
    return lambda: np.asarray(fast(*placed))


def jitted(field: Callable[..., Any], parts: Any, start: np.ndarray, gain: float) -> Callable[[], np.ndarray]:
    """The field under diffrax's Tsit5."""
    return compiled(under_diffrax(field, "Tsit5"), [tuple(part) for part in parts], start, gain)


def gznn_field(t: Any, Y: Any, parts: Any, gain: Any) -> Any:
    import jax.numpy as jnp
    from jax.scipy.linalg import cho_factor, cho_solve

    A, _, C, *_ = values = jets(parts, t, jnp)
    left = cho_solve(cho_factor(A.T @ A), gznn_right_side(*values, Y, gain))
    return cho_solve(cho_factor(C @ C.T), left.T).T


def sylvester_field(t: Any, X: Any, parts: Any, gain: Any) -> Any:
    """By eigenvectors, which is faster under JAX than its Schur form or the Kronecker product."""
    import jax.numpy as jnp
    from jax.scipy.linalg import solve_sylvester

    A, B, C, dA, dB, dC = jets(parts, t, jnp)
    return solve_sylvester(A, B, -gain * (A @ X + X @ B - C) - dA @ X - X @ dB + dC, method="eigen").real


def square_root_field(t: Any, X: Any, parts: Any, gain: Any) -> Any:
    import jax.numpy as jnp

    S, dS = jets(parts, t, jnp)
    eye = jnp.eye(len(X))
    push = dS - gain * (X @ X - S)
    return jnp.linalg.solve(jnp.kron(X, eye) + jnp.kron(eye, X.T), push.ravel()).reshape(X.shape)
