"""Working under torch's ambient modes: the transforms of `torch.func`, forward mode and inference mode."""

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad


def transforming() -> bool:
    """Whether the caller runs under `torch.vmap`, `torch.func.grad` or their kin, which forbid `requires_grad_`."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as they do under `torch.func.jvp` and `jacfwd`."""
    return forward_ad._current_level >= 0


def to_numpy(value: Tensor) -> np.ndarray:
    """The values on the host, also of a tensor that `torch.func.grad` has wrapped."""
    if not transforming():
        return value.numpy(force=True)
    with torch._C._DisableFuncTorch():
        return torch.func.debug_unwrap(value).numpy(force=True)


def constant(values: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that may be cached: it belongs to no mode that happens to be active."""
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        return torch.tensor(values, dtype=dtype, device=device)
