"""DoRA, with PEFT's values and gradients but without its dense temporaries."""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora.dora import DoraLinearLayer
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor

from .._functional import linear


def is_plain(layer: Any, name: str) -> bool:
    """Whether an adapter's variant is PEFT's own DoRA, and nothing watches its magnitudes."""
    if type(layer.lora_variant[name]) is not DoraLinearVariant:
        return False
    module = layer.lora_magnitude_vector[name]
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return (
        type(module) is DoraLinearLayer
        and not any(hooks)
        and "forward" not in vars(module)
        and type(module.weight) in (Tensor, torch.nn.Parameter)
        and layer.lora_B[name].bias is None
        and isinstance(layer.scaling[name], float | int)
    )


def _add_scaled(y: Tensor, z: Tensor, excess: Tensor) -> Tensor:
    """A gradient that is summed over many rows could overflow in float16."""
    narrow = z.dtype != torch.float16 or not excess.requires_grad
    return torch.addcmul(y, z, excess.to(z.dtype) if narrow else excess).to(z.dtype)


def forward(layer: Any, name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With g = magnitude / norm, and z the adapted layer without its bias, that is g z + bias."""
    A, B, scale = layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name]
    squares = torch.ops.lowrank.squared_row_norms(weight.detach(), A.detach(), B.detach(), scale)
    # g is near 1, so half precision keeps more of its difference from that.
    excess = layer.lora_magnitude_vector[name].weight * squares.rsqrt() - 1
    dropout = layer.lora_dropout[name]
    if not layer.training or type(dropout) is torch.nn.Identity:
        z = linear(x, A, B, weight=weight, scale=scale)
        y = _add_scaled(z, z, excess)
        return y if bias is None else y + bias.to(y.dtype)
    # Only what the adapter adds to the base layer sees the dropout.
    dropped = dropout(x)
    z = linear(dropped, A, B, weight=weight, scale=scale)
    y = linear(dropped, A, B, scale=scale, add=F.linear(x, weight, bias))
    return _add_scaled(y, z, excess)
