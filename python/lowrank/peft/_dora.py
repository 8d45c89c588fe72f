"""DoRA, with PEFT's values and gradients but without its dense temporaries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._functional import linear
from ._view import Adapter


def forward(
    adapter: Adapter, x: Tensor, weight: Tensor, bias: Tensor | None, drops: bool
) -> Tensor:
    """With gain = magnitude / norm, that is gain times the adapted product, plus the bias.

    The gain is never rounded to half precision. It may be far from 1, where the adapter outweighs a
    row of the weight, or nearer to 1 than half precision can tell.
    """
    A, B, scale = adapter["up"].weight, adapter["down"].weight, adapter["scale"]
    squares = torch.ops.lowrank.squared_row_norms(weight.detach(), A.detach(), B.detach(), scale)
    # PEFT rounds the norms as it rounded the first magnitudes, so a fresh adapter has a gain of 1.
    gain = adapter["magnitudes"].weight / squares.sqrt().to(A.dtype).to(squares.dtype)
    if drops:
        # Only what the adapter adds to the base layer sees the dropout. Its factor joins the
        # gains, since it could take x past float16's range.
        dropout = adapter["dropout"]
        kept = x * dropout(torch.ones_like(x, dtype=A.dtype)).ne(0)
        factor = 1 / (1 - dropout.p) if dropout.p < 1 else 0
        base = F.linear(x, weight, bias)
        y = torch.addcmul(base, F.linear(kept, weight), (gain - 1) * factor).to(base.dtype)
        return linear(kept, (A * gain[:, None]).to(A.dtype), B, scale=scale * factor, add=y)
    z = linear(x, A, B, weight=weight, scale=scale)
    # In place there is no float32 temporary, but the gain's gradient is summed in z's dtype.
    in_place = z.dtype == torch.bfloat16 or not gain.requires_grad
    y = z.mul_(gain) if in_place else (z * gain).to(z.dtype)
    return y if bias is None else y + bias.to(y.dtype)
