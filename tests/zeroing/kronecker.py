"""The six networks as their paper writes them: W(t) vec(y') = r(t), with Kronecker products, in NumPy.

It shares nothing with the package. The paper's misprints are corrected, and lstsq stands in for W + 1e-8·I.
"""

import numpy as np
from scipy.integrate import solve_ivp


def H(M):
    return M.conj().T


def vec(M):
    return M.reshape(-1, order="F")


def pinv_and_rate(P, dP):
    Q = np.linalg.pinv(P, rcond=1e-10)
    m, n = P.shape
    return Q, -Q @ dP @ Q + Q @ H(Q) @ H(dP) @ (np.eye(m) - P @ Q) + (np.eye(n) - Q @ P) @ H(dP) @ H(Q) @ Q


def weights(model, A, dA, C, dC):
    """L, L', R and R' of E = L(AYC − B)R."""
    if model == "TZNN":
        return np.eye(len(A)), 0 * A, np.eye(len(C)), 0 * C
    if model == "GZNN":
        return H(A), H(dA), H(C), H(dC)
    if model == "NZNNV1":
        return *pinv_and_rate(A, dA), *pinv_and_rate(C, dC)
    S1, S2 = np.linalg.inv(H(A) @ A + 0.1 * np.eye(A.shape[1])), np.linalg.inv(C @ H(C) + 0.1 * np.eye(len(C)))
    dS1, dS2 = -S1 @ (H(dA) @ A + H(A) @ dA) @ S1, -S2 @ (dC @ H(C) + C @ H(dC)) @ S2
    return S1 @ H(A), dS1 @ H(A) + S1 @ H(dA), H(C) @ S2, H(dC) @ S2 + H(C) @ dS2


def solve_mass(P, Q, r):
    """D with P D Q = r."""
    flat = np.linalg.lstsq(np.kron(Q.T, P), vec(r), rcond=1e-11)[0]
    return flat.reshape(P.shape[1], Q.shape[0], order="F")


def trajectory(model, coefficients, Y0, t, law):
    """Y at the times t. `coefficients(t)` gives A, B, C and their derivatives; `law(E)` gives E'."""
    A, _, C, *_ = coefficients(t[0])
    starts = [Y0, H(A), H(C)] if model in ("NZNNV2", "DZNN") else [Y0]
    cuts = np.cumsum([start.size for start in starts])[:-1]

    def field(time, y):
        A, B, C, dA, dB, dC = coefficients(time)
        Y, *rest = (part.reshape(start.shape) for part, start in zip(np.split(y, cuts), starts, strict=True))
        residual, drift, rates = A @ Y @ C - B, dA @ Y @ C + A @ Y @ dC - dB, []
        if rest:
            L, R = rest
            I, J = np.eye(len(A)), np.eye(C.shape[1])
            dL = solve_mass(-H(A) @ A, I, law(H(A) @ (I - A @ L)) - H(dA) @ (I - A @ L) + H(A) @ dA @ L)
            dR = solve_mass(-J, C @ H(C), law((J - R @ C) @ H(C)) - (J - R @ C) @ H(dC) + R @ dC @ H(C))
            rates = [dL, dR]
        else:
            L, dL, R, dR = weights(model, A, dA, C, dC)
        if model == "DZNN":
            dY = law(Y - L @ B @ R) + dL @ B @ R + L @ dB @ R + L @ B @ dR
        else:
            dY = solve_mass(L @ A, C @ R, law(L @ residual @ R) - dL @ residual @ R - L @ drift @ R - L @ residual @ dR)
        return np.concatenate([rate.ravel() for rate in [dY, *rates]])

    y0 = np.concatenate([start.ravel() for start in starts])
    run = solve_ivp(field, (t[0], t[-1]), y0, t_eval=t, method="DOP853", rtol=1e-10, atol=1e-12)
    return run.y[: Y0.size].T.reshape(len(t), *Y0.shape)
