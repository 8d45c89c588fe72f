"""The best low-rank factors of a dense matrix."""

from numbers import Integral

import torch
from torch import Tensor


def truncated_factors(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns contiguous (A, B) in the weight's dtype, which share the singular values evenly."""
    if weight.dim() < 2:
        raise ValueError(
            f"lowrank: expected a matrix (..., n, m), but got shape {tuple(weight.shape)}"
        )
    most = min(weight.shape[-2:])
    if not isinstance(rank, Integral) or not 0 <= rank <= most:
        raise ValueError(
            f"lowrank: expected rank in [0, {most}] for shape {tuple(weight.shape)}, "
            f"but got {rank!r}"
        )
    if not (weight.is_floating_point() or weight.is_complex()):
        raise TypeError(f"lowrank: expected a floating-point matrix, but got {weight.dtype}")
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    # CUDA's default driver is iterative, and several digits less accurate.
    U, s, Vh = torch.linalg.svd(wide, full_matrices=False, driver="gesvd" if wide.is_cuda else None)
    root = s[..., :rank].sqrt()
    A = U[..., :rank] * root.unsqueeze(-2)
    B = root.unsqueeze(-1) * Vh[..., :rank, :]
    return A.to(weight.dtype).contiguous(), B.to(weight.dtype).contiguous()
