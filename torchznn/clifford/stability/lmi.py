"""The matrix inequality for V = zᵀPz: its plain check, and its solution by cvxpy at given alphas."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from torchznn.clifford.stability.error_system import ErrorSystem
from torchznn.core.errors import import_extra

MAX_STATES = 256
# What `tighten` leaves to spare, relative to each alpha, so that the check is decided far above rounding.
_SPARE = 1e-6
_MAX_CONDITION = 1e10
_SOLVER_WORK = 300 * 128**2


class Multipliers(NamedTuple):
    """P (n, n), the diagonals (3, n) of R1, R2 and R3, and (α1, α21, α22, α3)."""

    P: np.ndarray
    R: np.ndarray
    alphas: np.ndarray


def _omega(system: ErrorSystem, found: Multipliers) -> tuple[np.ndarray, np.ndarray]:
    """Ω over (z, z_γ, z_σ, f̃, f̃_σ, ∫Kz, ∫Kf̃), and the same sum with every term's absolute value."""
    from scipy.linalg import block_diag

    n, (P, R, alphas), gap = system.size, found, system.lags.max_graininess
    A, B, G = (np.zeros((n, n)) if weight is None else weight.numpy() for weight in system.weights)
    K1, K2, K3, K4 = map(np.diag, (system.k1.numpy(), *system.gains.numpy()))
    R1, R2, R3 = map(np.diag, R)
    L1, L2, L3 = map(np.diag, R * system.lipschitz.numpy() ** 2)

    def assemble(M: np.ndarray, P: np.ndarray, sign: float) -> np.ndarray:
        P1, P21, P22, P3 = (alpha * P for alpha in alphas)
        blocks = P1 + L1, sign * P21, L2 + sign * P22, sign * R1, sign * R2, L3 + sign * P3, sign * R3
        total, PM = block_diag(*blocks), P @ M
        total[:n] += PM
        total[:, :n] += PM.T
        return total + gap * M.T @ PM if gap else total

    M = np.hstack([-K1, -K2, -K3, A, B, -K4, G])
    return assemble(M, P, -1.0), assemble(np.abs(M), np.abs(P), 1.0)


def _definite(matrix: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether a symmetric matrix is positive definite by more than the rounding of terms as large as `sizes`."""
    if not (np.isfinite(sizes).all() and (matrix.diagonal() > 0).all()):
        return False
    scale = np.outer(*[sizes.diagonal() ** -0.5] * 2)
    rounding = 2 * len(matrix) * np.finfo(float).eps * (sizes * scale).sum(1).max()
    return bool(np.linalg.eigvalsh(matrix * scale)[0] > rounding)


def holds(system: ErrorSystem, found: Multipliers, rate: float) -> bool:
    """Whether P > 0 and Ω < 0 by their eigenvalues, and the alphas let the norm decay at `rate`."""
    P, R, alphas = found
    signs = np.array_equal(P, P.T) and (R > 0).all() and (alphas > 0).all()
    if not (
        signs and system.lags.max_graininess * alphas[0] < 1 and system.lags.allow(2 * rate, alphas[0], alphas[1:])
    ):
        return False
    omega, sizes = _omega(system, found)
    return _definite(P, np.abs(P)) and math.isfinite(overshoot(P)) and _definite(-omega, sizes)


def rate(system: ErrorSystem, alphas: np.ndarray) -> float:
    """The rate of the norm, which is half that of V."""
    return system.lags.fastest(alphas[0], alphas[1:]) / 2


def overshoot(P: np.ndarray) -> float:
    """√cond P, rounded up."""
    low, high = np.linalg.eigvalsh(P)[[0, -1]]
    return math.sqrt(high / (low - 1e-12 * high)) if high < _MAX_CONDITION * low else math.inf


def tighten(system: ErrorSystem, found: Multipliers) -> Multipliers | None:
    """The same P and R with the largest α1 that they admit, by Schur complements. Absent terms get tiny multipliers."""
    P, R, alphas = (found.P + found.P.T) / 2, found.R.copy(), found.alphas.copy()
    if not (np.isfinite(P).all() and np.isfinite(R).all() and math.isfinite(overshoot(P))):
        return None
    # In the coordinates Tz, P is the identity.
    T = np.linalg.cholesky(P).T
    U, identity, gap = np.linalg.inv(T), np.eye(system.size), system.lags.max_graininess
    slopes, least = system.lipschitz.numpy() ** 2, np.linalg.eigvalsh(P)[0]
    alphas[1:][system.lags.factors(0.0) == 0] = _SPARE * (size := float(system.k1.abs().max()) or 1.0)
    pushed = np.zeros_like(P)
    for j, weight in enumerate(system.weights):
        if weight is None:
            R[j] = _SPARE * (alphas[j + 1] if j else size) * least / slopes
        else:
            pushed += (moved := T @ weight.numpy()) / R[j] @ moved.T
        R[j] *= 1 + _SPARE
    sector = [U.T * (row * slopes) @ U for row in R]
    for j, gain in enumerate(system.gains.numpy()):
        floor = np.linalg.eigvalsh(sector[j])[-1] if j else 0.0
        if gain.any():
            alphas[j + 1] = max(alphas[j + 1], floor * (1 + _SPARE))
            moved = T * gain @ U
            pushed += moved @ np.linalg.solve(alphas[j + 1] * identity - bool(j) * sector[j], moved.T)
        elif j and system.weights[j] is not None:
            alphas[j + 1] = floor
    K = T * system.k1.numpy() @ U
    if gap * np.linalg.eigvalsh(pushed)[-1] >= 1 - _SPARE:
        return None
    room = K + K.T - sector[0] - pushed - gap * (pushed - K).T @ np.linalg.solve(identity - gap * pushed, pushed - K)
    alphas[0] = np.linalg.eigvalsh(room)[0] - 10 * _SPARE * size
    alphas[1:] *= 1 + 10 * _SPARE
    return Multipliers(P, R, alphas)


def solve(system: ErrorSystem, alphas: np.ndarray, iterations: int = 2500) -> Multipliers | None:
    """The P and R that satisfy the inequality at `alphas` with the widest margin, still unchecked.

    It is posed for Q = P⁻¹ and S = (LRL)⁻¹, where only diagonal matrices multiply Q, so the problem stays sparse.
    """
    cp = import_extra("cvxpy", "lmi", "The matrix inequality")
    n, unit, slopes = system.size, alphas[0], system.lipschitz.numpy()
    k, gains, gap = system.k1.numpy() / unit, system.gains.numpy() / unit, system.lags.max_graininess * unit
    # Multiplying from the right by a blade permutes each neuron's coefficients, up to sign, and commutes with
    # the weights. So one multiplier for each neuron loses nothing, unless L tells its coefficients apart.
    shared = system.dim if (slopes[:: system.dim] == slopes.reshape(-1, system.dim).T).all() else 1
    Q, margin = cp.Variable((n, n), symmetric=True), cp.Variable()
    floor, S = margin * np.eye(n), cp.Variable((3, n // shared), nonneg=True)
    room = cp.multiply((k[:, None] + k - gap * np.outer(k, k) - 1) / (1 - gap), Q) - floor
    constraints = [cp.trace(Q) == n, Q >> floor, margin <= 1]
    weights = system.sloped()

    def bordered(corner: Any, j: int, gain: np.ndarray, share: float) -> Any:
        inner = cp.diag(S[j][np.arange(n) // shared]) - share * Q - floor
        side = cp.multiply(np.outer(gain, np.ones(n)), Q)
        return (inner if corner is None else cp.bmat([[corner, side], [side.T, inner]])) >> 0

    for j, (weight, gain, alpha) in enumerate(zip(weights, gains, alphas[1:] / unit, strict=True)):
        room = room - cp.multiply(np.outer(gain, gain) / alpha, Q)
        if weight is None:
            constraints.append(S[j] == 1)
            continue
        columns = (weight / unit).reshape(n, -1, shared).transpose(1, 0, 2)
        room = room - cp.reshape((columns @ columns.transpose(0, 2, 1)).reshape(-1, n * n).T @ S[j], (n, n), order="F")
        if j:
            share = cp.Variable((n, n), symmetric=True) if gain.any() else None
            constraints.append(bordered(share, j, gain / alpha, 1 / alpha))
            room = room if share is None else room - share
    own = (1 - gap * k) / (1 - gap)
    constraints.append(room >> 0 if weights[0] is None else bordered(room, 0, own, gap / (1 - gap)))
    with warnings.catch_warnings():
        # Whatever the solver says of its answer, only the eigenvalue check counts.
        warnings.simplefilter("ignore")
        try:
            cp.Problem(cp.Maximize(margin), constraints).solve(
                "SCS", eps=1e-5, max_iters=min(_SOLVER_WORK // n**2, iterations), canon_backend="SCIPY"
            )
        except cp.SolverError:
            return None
    if Q.value is None or not (S.value > 0).all() or not math.isfinite(overshoot(Q.value)):
        return None
    R = unit / np.repeat(S.value, shared, 1) / slopes**2
    return Multipliers(np.linalg.inv(Q.value), R, alphas)
