"""Pseudoinverses that know their rank."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchznn.core.linalg.basics import frobenius, gram, identity, left_inverse
from torchznn.core.linalg.elimination import eliminate, is_graded
from torchznn.core.linalg.regularized import regularized_pinv
from torchznn.core.modes import in_forward_mode, is_pure, transforming

# In float64 the normal equations lose at most four digits below this squared condition number.
_WELL_CONDITIONED = 1e4
# From this many entries on, the regularised Cholesky factorisation is faster than the SVD.
_MANY_ENTRIES = 1500
# The rest are powers of the rounding error. Beyond this condition number, units are worth a look: 5e4 in float64.
_ILL_CONDITIONED = -0.3
# Rows or columns that differ by this ratio may be in different units: 1e-3 in float64.
_GRADED = 0.19
# A difference below this share of its terms may be their rounding error: 2e-12 in float64.
_CANCELLATION = 0.75
# What rounding leaves of sums of numbers near 1, such as sines and cosines: 3e-13 in float64.
_RESIDUE = 0.8


class Factor:
    """The pseudoinverse of matrices (..., m, n), by the cheapest method whose error scales with cond(A).

    A singular value at the rounding error of the largest is zero, unless it only comes from rows or columns in small
    units. One that is also as small as the rounding residue of numbers near 1 is zero in any case.

    Args:
        matrix: A.
        rank: the rank that each matrix is meant to have. The pseudoinverse keeps that many singular values,
            so it has a pole where the rank drops instead of a quiet jump. By default it is measured.
        eps: the rounding error of A's entries, if it is larger than that of its dtype.
        target: the right-hand side (..., m, h) of A's equations, if there is one. A row that is tiny in both is an
            equation in small units, not residue.
        pure: whether to read nothing back to the host, as `torch.vmap` needs. Give the rank as an int then: a full
            rank costs one factorisation, and `full` is known.

    Attributes:
        pinv: A†, (..., n, m). Its derivatives of every order are those at constant rank.
        rank: (...).
        full: whether every matrix is known to have rank min(m, n).
        gram_inverse: (AᵀA)⁻¹, or (AAᵀ)⁻¹ for a wide A, if A is so well conditioned that it was formed; else None.
        gram: the matrix that this inverts.
        condition: roughly cond(A)², where Cholesky was tried.
        log_volume: the sum of the logarithms of the singular values kept; NaN where the rank is not as meant.
    """

    gram_inverse: Tensor | None = None
    condition = math.inf

    def __init__(
        self,
        matrix: Tensor,
        rank: Tensor | int | None = None,
        eps: float = 0.0,
        target: Tensor | None = None,
        pure: bool = False,
    ) -> None:
        pure = pure or is_pure()
        self.matrix, self.wide = matrix, matrix.shape[-2] < matrix.shape[-1]
        self._size, self._target, self._pure = min(matrix.shape[-2:]), target, pure
        self._eps = max(eps, torch.finfo(matrix.dtype).eps)
        self._tolerance = (8 + math.sqrt(sum(matrix.shape[-2:]))) * self._eps
        if isinstance(rank, int):
            self.full = rank == self._size
        else:
            self.full = not pure and (rank is None or bool((rank == self._size).all()))
        self._meant_full = self.full and rank is not None
        if self.full and pure:
            self._sorted_qr()
        elif not (self.full and self._triangular()):
            self._any_rank(rank)

    def _tall(self, matrix: Tensor) -> Tensor:
        return matrix.mH if self.wide else matrix

    def _triangular(self) -> bool:
        """Cholesky for well-conditioned matrices, else QR; False if one may be rank-deficient or in mixed units."""
        tall = self._tall(self.matrix)
        size = frobenius(tall.detach())
        if tall.dtype.to_real() == torch.float64:
            self.gram = gram(tall)
            triangle, failed = torch.linalg.cholesky_ex(self.gram)
            root = torch.linalg.solve_triangular(triangle, identity(self._size, tall), upper=False)
            bound = (size * frobenius(root.detach())).add_(failed, alpha=1e100).max().item()
            self.condition = bound * bound / self._size
            if self.condition < _WELL_CONDITIONED:
                self._triangle, self.gram_inverse = triangle, gram(root)
                return True
        elif not tall.is_cpu and self._widened(tall):
            return True
        basis, self._triangle = torch.linalg.qr(tall)
        inverse = torch.linalg.solve_triangular(self._triangle, basis.mH, upper=True)
        self.pinv = self._tall(inverse)
        bound = (size * frobenius(inverse.detach())).max().item()
        if not bound * self._tolerance < 1:
            return False
        return bound < self._eps**_ILL_CONDITIONED or not is_graded(tall.detach(), self._eps**_GRADED).any()

    def _widened(self, tall: Tensor) -> bool:
        """An accelerator runs QR one matrix at a time. Cholesky in float64 is as accurate as QR in float32."""
        wide = tall.to(torch.promote_types(tall.dtype, torch.float64))
        self._triangle, failed = torch.linalg.cholesky_ex(gram(wide))
        inverse = torch.cholesky_solve(wide.mH, self._triangle)
        self.pinv = self._tall(inverse.to(tall.dtype))
        bound = (frobenius(wide.detach()) * frobenius(inverse.detach())).add_(failed, alpha=1e100).max().item()
        return bound < self._eps**_ILL_CONDITIONED * self._size

    def _sorted_qr(self) -> None:
        """Full rank, unchecked. QR does not mind the units of columns, nor those of rows if the largest come first."""
        tall = self._tall(self.matrix)
        sizes = tall.detach().abs().amax(-1, keepdim=True)
        if tall.shape[-2] == self._size:
            self.pinv = torch.linalg.inv_ex(tall / sizes).inverse / sizes.mT
            return
        order = sizes.argsort(-2, descending=True)
        basis, self._triangle = torch.linalg.qr(tall.gather(-2, order.expand(tall.shape)))
        basis = basis.gather(-2, order.argsort(-2).expand(tall.shape))
        self.pinv = self._tall(torch.linalg.solve_triangular(self._triangle, basis.mH, upper=True))

    def _any_rank(self, rank: Tensor | int | None) -> None:
        if isinstance(rank, int):
            rank = torch.full((), rank, device=self.matrix.device)
        if rank is None or self.full or self._pure or self.matrix.numel() < _MANY_ENTRIES:
            self.pinv, self.rank, self.log_volume = self._decompose(self.matrix, rank, self._units)
            self.full = not self._pure and bool((self.rank == self._size).all())
        else:
            self.rank = rank.expand(self.matrix.shape[:-2])
            self._regularized()

    def _regularized(self) -> None:
        """The fast way for the matrices that allow it, and a decomposition for the few that do not."""
        batch, rank = self.matrix.shape[:-2], self.rank.reshape(-1)
        flat = self.matrix.reshape(-1, *self.matrix.shape[-2:])
        fixed = flat.detach()
        X, log_volume, trusted = regularized_pinv(self._tall(fixed), rank, self._tolerance)
        X = self._tall(X).resolve_conj()
        if _has_derivatives(flat):
            X = X.where(trusted[:, None, None], 0)
            columns, rows, change = fixed @ X, X @ fixed, flat - fixed
            left = left_inverse(columns + change @ X, identity(columns.shape[-1], X) - columns)
            right = left_inverse((rows + X @ change).mH, identity(rows.shape[-1], X) - rows).mH
            X = right @ (X + X @ change @ X) @ left
        if len(rest := (~trusted).nonzero()[:, 0]):
            exact, _, log_volume[rest] = self._decompose(
                flat[rest], rank[rest], lambda: self._units().reshape(len(flat), -1, 1)[rest]
            )
            X = X.index_put((rest,), exact)
        self.pinv, self.log_volume = X.reshape(*batch, *X.shape[-2:]), log_volume.view(batch)

    def _units(self) -> Tensor:
        """The size of each row of the target beside the largest, (..., m, 1); 1 where that tells nothing."""
        shape, target = (*self.matrix.shape[:-1], 1), self._target
        if target is None or target.shape[-2] != shape[-2]:
            return self.matrix.real.new_ones(()).expand(shape)
        sizes = target.detach().abs().amax(-1, keepdim=True)
        shared = [dim for dim in range(-len(shape), -2) if shape[dim] < sizes.shape[dim]]
        sizes = sizes.amax(shared, keepdim=True) if shared else sizes
        # A right-hand side that passes through zero must not take away a full rank that was given.
        units = (sizes / sizes.amax(-2, keepdim=True)).where(sizes > 0, 0.0 if self._meant_full else 1.0)
        return units.expand(shape)

    def _decompose(self, matrix: Tensor, rank: Tensor | None, units: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        """The pseudoinverse, the rank and the volume's logarithm: by the SVD, or by elimination in mixed units."""
        finite = matrix.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        matrix = matrix.where(finite, 0)
        left, values, right = torch.linalg.svd(matrix.detach(), full_matrices=False)
        places = torch.arange(self._size, device=matrix.device)
        floor, measured = self._tolerance * values[..., :1], rank is None
        rank = (values > floor).sum(-1) if rank is None else rank.expand(values.shape[:-1])
        kept = places < rank[..., None]
        # The gap between the two thresholds keeps rounding error from passing for a change of rank.
        holds, no_more = ((values > floor / 4) | ~kept).all(-1), ((values <= floor * 8) | kept).all(-1)
        log_volume = values.where(kept, 1).log().sum(-1)

        small = values < self._eps**-_ILL_CONDITIONED * values[..., :1]
        chosen = (small if measured else small & kept).any(-1)
        if self._pure or chosen.any():
            chosen = chosen & is_graded(matrix.detach(), self._eps**_GRADED)
        if not self._pure and not chosen.any():
            pinv = _svd_pinv(matrix, left, values, right, kept)
        else:
            residue = torch.finfo(matrix.dtype).eps ** _RESIDUE * units()
            least = floor[..., None].minimum(residue) / (1 if measured else 4)
            elimination = eliminate(matrix, self._eps**_CANCELLATION, least)
            pivots = (elimination.pivots != 0).sum(-1)
            chosen = chosen & (pivots >= rank)
            rank = pivots.where(chosen, rank) if measured else rank
            pinv, graded_volume = elimination.inverted((places < rank[..., None]) & chosen[..., None])
            pinv = pinv + _svd_pinv(matrix, left, values, right, kept & ~chosen[..., None])
            log_volume, holds = graded_volume.where(chosen, log_volume), holds | chosen
        return pinv.where(finite, math.nan), rank, log_volume.where(holds & no_more, math.nan)

    @functools.cached_property
    def pinv(self) -> Tensor:
        assert self.gram_inverse is not None
        return self.matrix.mH @ self.gram_inverse if self.wide else self.gram_inverse @ self.matrix.mH

    @functools.cached_property
    def row_projector(self) -> Tensor:
        """A†A, (..., n, n)."""
        return self.pinv @ self.matrix

    @functools.cached_property
    def column_projector(self) -> Tensor:
        """AA†, (..., m, m)."""
        return self.matrix @ self.pinv

    @functools.cached_property
    def rank(self) -> Tensor:
        return torch.full(self.matrix.shape[:-2], self._size, device=self.matrix.device)

    @functools.cached_property
    def log_volume(self) -> Tensor:
        if not hasattr(self, "_triangle"):
            return torch.linalg.slogdet(self.matrix.detach()).logabsdet
        return self._triangle.detach().diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


def _has_derivatives(matrix: Tensor) -> bool:
    return (matrix.requires_grad and torch.is_grad_enabled()) or in_forward_mode() or transforming()


def _svd_pinv(matrix: Tensor, left: Tensor, values: Tensor, right: Tensor, kept: Tensor) -> Tensor:
    """A† from the singular values that are `kept`.

    The SVD has no derivative where they repeat. But with the fixed U = Σ⁻¹·leftᵀ and V = rightᵀ·Σ⁻¹, every nearby
    matrix of the same rank has A† = (UA)†(UAV)(AV)† exactly.
    """
    scales = values.reciprocal().where(kept, 0)
    V = right.mH * scales[..., None, :]
    if not _has_derivatives(matrix):
        return V @ left.mH
    U, change, unused = scales[..., None] * left.mH, matrix - matrix.detach(), torch.diag_embed(~kept)
    columns = left_inverse(left * kept[..., None, :] + change @ V, unused)
    rows = left_inverse((right * kept[..., None] + U @ change).mH, unused).mH
    return rows @ (torch.diag_embed(scales) + U @ change @ V) @ columns
