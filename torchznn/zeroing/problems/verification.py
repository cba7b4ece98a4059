"""Checking the solution of a quadratic program on the data as they were given."""

import torch
from torch import Tensor

from torchznn.zeroing.problems.equilibration import FAR, largest

# An entry of z that should be 0 is judged as if it had this share of its size.
_LEAST_SHARE = 1e-2


def violations(K: Tensor, r: Tensor, products: Tensor, z: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """The violation of each optimality condition, relative to that condition's own terms; (B, N, 1).

    A condition whose terms all vanish needs a size for the entries of z. An entry's size is that at which it would
    first outweigh a condition with a right side, kept between `least` and `most`.

    Args:
        K, r, products: (B, N, N), (B, N, 1) and (B, q, 1), as in `solve_programs`.
        z, least, most: (B, N, 1).
    """
    free, magnitudes = K.shape[-1] - products.shape[-2], K.abs()
    terms = magnitudes @ z.abs() + r.abs()
    anchors = terms.where((r != 0) & (r < FAR), torch.inf)
    sizes = largest(magnitudes / anchors).mT.reciprocal().clamp(least, most)
    terms = terms + _LEAST_SHARE * magnitudes @ sizes
    terms = terms.where(terms > 0, 1)

    residual = r - K @ z
    slack, y = residual[:, free:], z[:, free:]
    # How far the slack or the multiplier, whichever is nearer, must move for their product to be right.
    lengths, forces = terms[:, free:], y.abs() + _LEAST_SHARE * sizes[:, free:]
    slack, y, goal = slack / lengths, y / forces, products / (lengths * forces)
    gap = (slack + y - ((slack - y) ** 2 + 4 * goal).sqrt()) / 2
    gap = gap.where(magnitudes[:, free:].sum(2, keepdim=True) > 0, slack.clamp(max=0))
    return torch.cat([residual[:, :free] / terms[:, :free], gap], 1).nan_to_num(torch.inf, torch.inf)
