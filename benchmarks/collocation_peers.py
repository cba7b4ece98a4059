"""Problems that have no closed form in the error, and their networks derived by hand for diffrax and SciPy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from benchmarks.zeroing_peers import ATOL, RTOL, TIMES, jets, waves

jax.config.update("jax_enable_x64", True)

#: The null spaces turn by this many radians in a unit of time.
TURNING = 0.5
FREQUENCIES = TURNING * np.array([0, 1, 1, 2, 2])
PHASES = np.pi / 2 * np.array([1, 0, 1, 0, 1])


def turning(rows: int, columns: int, rank: int, seed: int = 0) -> np.ndarray:
    """The terms Mₖ of U(t) A V(t) = Σ sin(ωₖt + φₖ) Mₖ, for a matrix A of this rank and rotations U and V."""
    random = np.random.default_rng(seed)

    def spin(size: int) -> np.ndarray:
        planes = np.linalg.qr(random.normal(size=(size, size)))[0]
        half = planes[:, : size // 2] @ planes[:, size // 2 : size // 2 * 2].T
        return TURNING * (half - half.T)

    left, _, right = np.linalg.svd(random.normal(size=(rows, columns)))
    A, U, V = left[:, :rank] * np.linspace(1, 3, rank) @ right[:rank], spin(rows), spin(columns)
    times = 2 * np.pi / TURNING * np.arange(5) / 5
    samples = np.stack([expm(t * U) @ A @ expm(t * V) for t in times])
    return np.tensordot(np.linalg.inv(np.sin(times[:, None] * FREQUENCIES + PHASES)), samples, 1)


def deficient_parts(size: tuple[int, ...], rank: int) -> list[np.ndarray]:
    m, n, k, h = size
    return [turning(m, n, rank), *waves((m, h), (k, h))]


def deficient_jets(parts: Any, t: Any) -> list[Any]:
    """A, B, C, their derivatives, A† by the SVD, and C† by Cholesky."""
    terms, *others = parts
    A = jnp.tensordot(jnp.sin(FREQUENCIES * t + PHASES), terms, 1)
    dA = jnp.tensordot(FREQUENCIES * jnp.cos(FREQUENCIES * t + PHASES), terms, 1)
    B, C, dB, dC = jets(others, t, jnp)
    return [A, B, C, dA, dB, dC, jnp.linalg.pinv(A, 1e-8), cho_solve(cho_factor(C @ C.T), C).T]


def gznn_field(t: Any, Y: Any, parts: Any, gain: Any) -> Any:
    A, B, C, dA, dB, dC, left, right = deficient_jets(parts, t)
    YC = Y @ C
    R = A @ YC - B
    push = gain * R + dA @ YC + A @ (Y @ dC) - dB + left.T @ (dA.T @ R)
    return -left @ (push @ right + R @ dC.T @ (right.T @ right))


def dznn_field(t: Any, state: Any, parts: Any, gain: Any) -> Any:
    A, B, C, dA, dB, dC, left, right = deficient_jets(parts, t)
    Y, X, Z = state
    gap, pulled = jnp.eye(len(A)) - A @ X, left @ dA
    outside = pulled.T @ X - gain * X
    dX = left @ (gain * gap + left.T @ (dA.T @ gap)) - pulled @ X + outside - left @ (A @ outside)
    gap = jnp.eye(len(Z)) - Z @ C
    dZ = (gain * gap + gap @ dC.T @ right.T - Z @ dC) @ right
    XB = X @ B
    return -gain * (Y - XB @ Z) + (dX @ B + X @ dB) @ Z + XB @ dZ, dX, dZ


def gnn_field(t: Any, Y: Any, parts: Any, gain: Any) -> Any:
    A, B, C = jets(parts, t, jnp)[:3]
    return -gain * A.T @ (A @ Y @ C - B) @ C.T


def by_scipy(field: Callable[[float, np.ndarray], np.ndarray], start: np.ndarray, method: str) -> np.ndarray:
    def flat(t: float, y: np.ndarray) -> np.ndarray:
        return field(t, y.reshape(start.shape)).ravel()

    solution = solve_ivp(flat, TIMES[[0, -1]], start.ravel(), method, TIMES, rtol=RTOL, atol=ATOL)
    return solution.y.T.reshape(-1, *start.shape)


def eigen_field(parts: Any, gain: float) -> Callable[[float, np.ndarray], np.ndarray]:
    """For the eigenvectors V stacked on the eigenvalues λ, with the errors AV − Vλ and diag(VᵀV) − 1."""

    def field(t: float, state: np.ndarray) -> np.ndarray:
        A, dA = jets(parts, t, np)
        V, values, size = state[:-1], state[-1], len(A)
        push = -gain * np.vstack([A @ V - V * values, (V * V).sum(0) - 1])
        push[:-1] -= dA @ V
        # Each eigenpair has a bordered system of its own.
        jacobians = np.zeros((size, size + 1, size + 1))
        jacobians[:, :-1, :-1] = A - values[:, None, None] * np.eye(size)
        jacobians[:, :-1, -1], jacobians[:, -1, :-1] = -V.T, 2 * V.T
        return np.linalg.solve(jacobians, push.T[..., None])[..., 0].T

    return field


def noisy_inverse_field(parts: Any, gain: float) -> Callable[[float, np.ndarray], np.ndarray]:
    """The ZNN for AX = I with the sign-bi-power activation, under the noise sin(2t)."""
    eye = np.eye(len(parts[0][0]))

    def field(t: float, X: np.ndarray) -> np.ndarray:
        A, dA = jets(parts, t, np)
        E = A @ X - eye
        F = np.sign(E) * (np.sqrt(np.abs(E)) + E * E) / 2
        return np.linalg.solve(A, np.sin(2 * t) - gain * F - dA @ X)

    return field
