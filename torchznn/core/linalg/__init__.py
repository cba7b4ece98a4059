"""Linear algebra on batches of matrices: pseudoinverses that know their rank."""

from torchznn.core.linalg.basics import blocks, frobenius, identity, irregular, sandwich
from torchznn.core.linalg.factor import Factor

__all__ = ["Factor", "blocks", "frobenius", "identity", "irregular", "sandwich"]
