"""The joint velocity for a velocity of the end: least norm, within bounds, and finite at singularities."""

from torchznn.control.arm.geometry.backend import Array, invert, library

#: Damped solves in a row, each aimed at what the last left over. Along a singular value σ they deliver the share
#: 1 − (D / (σ² + D))^ROUNDS, so the damping D leaves no bias away from singularities.
ROUNDS = 4
# Changing every wrong joint at once is quick but can cycle; changing only the first cannot.
_BLOCK_PIVOTS = 8


class LeastNorm:
    """Minimises ‖u − preferred‖ subject to J u = v and low ≤ u ≤ high; where that cannot be, ‖J u − v‖.

    It is the method of multipliers, whose rounds are strictly convex programs in a box. Each is solved exactly
    by pivoting, so u is continuous in the data, as an integrator needs. The joints that were at a bound in
    the last call are the first guess, which changes the work and not the answer.
    """

    def __init__(self) -> None:
        # For each joint, 1 at its upper bound, −1 at its lower, else 0; None if all are free.
        self._sides: Array | None = None

    def __call__(self, J: Array, v: Array, preferred: Array | None, low: Array, high: Array, D: Array) -> Array:
        """u (B, n) for J (B, m, n), v (B, m), `preferred`, `low` and `high` (B, n), and a diagonal D (B, m, m)."""
        xp, sides = library(J), self._sides
        low, high, v = low[:, None], high[:, None], v[:, None]
        if preferred is not None:
            v, low, high = (
                v - preferred[:, None] @ J.swapaxes(1, 2),
                low - preferred[:, None],
                high - preferred[:, None],
            )
        if sides is not None:
            sides = sides * xp.isfinite(xp.where(sides < 0, low, high)) if sides.shape == low.shape else None
        multiplier, done, pivots = None, 0, 0
        for _ in range(ROUNDS * (_BLOCK_PIVOTS + 8 * J.shape[2])):
            if sides is None:
                multipliers = _rounds(J, v, D, multiplier, ROUNDS - done)
                assumed = wanted = multipliers @ J
            else:
                free = sides == 0
                fixed = xp.where(free, 0, xp.where(sides < 0, low, high))
                multipliers = _rounds(J * free, v - fixed @ J.swapaxes(1, 2), D, multiplier, ROUNDS - done)
                wanted = multipliers @ J
                assumed = xp.where(free, wanted, fixed)
            u = xp.minimum(xp.maximum(wanted, low), high)
            if (u == assumed).all():
                break
            wrong = abs(u - assumed) > xp.finfo(u.dtype).eps ** 0.75 * abs(assumed).sum(2)[..., None]
            rounds = wrong.any(2).any(0).tolist()
            if not any(rounds):
                break
            if good := rounds.index(True):
                multiplier, done, pivots = multipliers[:, good - 1 : good], done + good, 0
            wrong, beyond = wrong[:, good : good + 1], (wanted - u)[:, good : good + 1]
            if pivots >= _BLOCK_PIVOTS:
                wrong = wrong & (wrong.cumsum(2) == 1)
            side = 1 * (beyond > 0) - 1 * (beyond < 0)
            sides = side * wrong if sides is None else xp.where(wrong, side * free, sides)
            pivots += 1
        self._sides = sides if sides is not None and sides.any() else None
        return u[:, -1] if preferred is None else u[:, -1] + preferred


def _rounds(J: Array, rest: Array, D: Array, multiplier: Array | None, count: int) -> Array:
    """The next `count` rows μ of μ (J Jᵀ + D) = rest + μ_previous D, as (B, count, m)."""
    xp = library(J)
    inverse = invert(J @ J.swapaxes(1, 2) + D)
    first, carry = rest @ inverse, D @ inverse
    rows = [first if multiplier is None else first + multiplier @ carry]
    for _ in range(count - 1):
        rows.append(first + rows[-1] @ carry)
    return xp.concatenate(rows, 1)
