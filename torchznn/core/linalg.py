"""Pseudoinverses that know their rank."""

import functools
import math

import torch
from torch import Tensor

from torchznn.core.jacobians import as_real

# In float64 the normal equations lose at most four digits below this squared condition number.
_WELL_CONDITIONED = 1e4


def frobenius(x: Tensor) -> Tensor:
    """The norm over the last two dimensions."""
    if x.is_complex():
        return torch.linalg.vector_norm(as_real(x), dim=(-3, -2, -1))
    return torch.linalg.vector_norm(x, dim=(-2, -1))


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def irregular(like: Tensor) -> Tensor:
    """A fixed matrix, shaped like the last two dimensions, in a direction that no problem singles out."""
    rows, columns = like.shape[-2:]
    return torch.arange(1, rows * columns + 1, device=like.device).square().sin().view(rows, columns)


def sandwich(left: Tensor | None, middle: Tensor, right: Tensor | None) -> Tensor:
    """left @ middle @ right, in the cheaper order, where None stands for the identity."""
    if left is not None and right is not None:
        m, (n, k), h = left.shape[-2], middle.shape[-2:], right.shape[-1]
        if m * k * (n + h) < n * h * (k + m):
            return left @ middle @ right
    if right is not None:
        middle = middle @ right
    return middle if left is None else left @ middle


def blocks(rows: list[list[Tensor]]) -> Tensor:
    """A block matrix whose blocks' batch dimensions broadcast."""
    batch = torch.broadcast_tensors(*(block.new_empty(*block.shape[:-2], 0) for row in rows for block in row))
    shape = batch[0].shape[:-1]
    return torch.cat([torch.cat([block.expand(*shape, -1, -1) for block in row], -1) for row in rows], -2)


def _gram(tall: Tensor) -> Tensor:
    """AᵀA. Below 400 products torch multiplies each matrix in a plain loop, so rows of zeros buy BLAS's speed."""
    rows, columns = tall.shape[-2:]
    if 200 < rows * columns**2 < 400 and tall.numel() > 2000:
        tall = torch.nn.functional.pad(tall, (0, 0, 0, 400 // columns**2 + 1 - rows))
    return tall.mH @ tall


class Factor:
    """The pseudoinverse of matrices (..., m, n), by the cheapest method whose error scales with cond(A).

    Args:
        matrix: A.
        rank: the rank that each matrix is meant to have. The pseudoinverse keeps that many singular values,
            so it has a pole where the rank drops instead of a quiet jump. By default it is measured.
        eps: the rounding error of A's entries, if it is larger than that of its dtype.

    Attributes:
        pinv: A†, (..., n, m).
        rank: (...).
        full: whether every matrix has rank min(m, n).
        gram_inverse: (AᵀA)⁻¹, or (AAᵀ)⁻¹ for a wide A, if A is so well conditioned that it was formed; else None.
        gram: the matrix that this inverts.
        condition: roughly cond(A)², where Cholesky was tried.
        log_volume: the sum of the logarithms of the singular values kept; NaN where the rank is not as meant.
    """

    gram_inverse: Tensor | None = None
    condition = math.inf

    def __init__(self, matrix: Tensor, rank: Tensor | None = None, eps: float = 0.0) -> None:
        self.matrix, self.wide = matrix, matrix.shape[-2] < matrix.shape[-1]
        self._size = min(matrix.shape[-2:])
        self._tolerance = (8 + math.sqrt(sum(matrix.shape[-2:]))) * max(eps, torch.finfo(matrix.dtype).eps)
        self.full = (rank is None or bool((rank == self._size).all())) and self._triangular()
        if not self.full:
            self._singular(rank)

    def _triangular(self) -> bool:
        """Cholesky for well-conditioned matrices, else QR; False if one of them may be rank-deficient."""
        tall = self.matrix.mH if self.wide else self.matrix
        size = frobenius(tall.detach())
        if tall.dtype.to_real() == torch.float64:
            self.gram = _gram(tall)
            triangle, failed = torch.linalg.cholesky_ex(self.gram)
            root = torch.linalg.solve_triangular(triangle, identity(self._size, tall), upper=False)
            bound = (size * frobenius(root.detach())).add_(failed, alpha=1e100).max().item()
            self.condition = bound * bound / self._size
            if self.condition < _WELL_CONDITIONED:
                self._triangle, self.gram_inverse = triangle, _gram(root)
                return True
        basis, self._triangle = torch.linalg.qr(tall)
        inverse = torch.linalg.solve_triangular(self._triangle, basis.mH, upper=True)
        self.pinv = inverse.mH if self.wide else inverse
        return bool((size * frobenius(inverse.detach())).max() * self._tolerance < 1)

    def _singular(self, rank: Tensor | None) -> None:
        matrix = self.matrix
        finite = matrix.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        left, values, right = torch.linalg.svd(matrix.detach().where(finite, 0), full_matrices=False)
        floor = self._tolerance * values[..., :1]
        self.rank = (values > floor).sum(-1) if rank is None else rank.expand(values.shape[:-1])
        kept = torch.arange(self._size, device=matrix.device) < self.rank[..., None]
        self.full = bool(kept.all())
        # The gap between the two thresholds keeps rounding error from passing for a change of rank.
        as_meant = torch.where(kept, values > floor / 4, values <= floor * 8).all(-1)
        self.log_volume = values.where(kept, 1).log().sum(-1).where(as_meant, math.nan)
        inverse = right.mH * values.reciprocal().where(kept, 0)[..., None, :] @ left.mH
        inverse = inverse.where(finite, math.nan)
        if matrix.requires_grad:
            # The SVD has no derivative at repeated singular values; the pseudoinverse has, at constant rank.
            inverse = inverse + pinv_rate(matrix.detach(), matrix - matrix.detach(), inverse)
        self.pinv = inverse

    @functools.cached_property
    def pinv(self) -> Tensor:
        assert self.gram_inverse is not None
        return self.matrix.mH @ self.gram_inverse if self.wide else self.gram_inverse @ self.matrix.mH

    @functools.cached_property
    def rank(self) -> Tensor:
        return torch.full(self.matrix.shape[:-2], self._size, device=self.matrix.device)

    @functools.cached_property
    def log_volume(self) -> Tensor:
        return self._triangle.detach().diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


def pinv_rate(matrix: Tensor, rate: Tensor, pinv: Tensor) -> Tensor:
    """The derivative of A† at constant rank, given A, A' and A†."""
    tall_part = pinv @ (pinv.mH @ rate.mH)
    wide_part = rate.mH @ pinv.mH @ pinv
    return tall_part - (tall_part @ matrix + pinv @ rate) @ pinv + wide_part - pinv @ (matrix @ wide_part)
