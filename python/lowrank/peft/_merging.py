"""PEFT's merge, where the base layer is a LowRankLinear.

PEFT adds an adapter to the base layer's weight, which such a layer does not have. The adapter joins
its factors instead. That is exact, and keeps the layer small.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..nn import LowRankLinear


def _set_factors(layer: LowRankLinear, A: Tensor, B: Tensor) -> None:
    layer.A = torch.nn.Parameter(A.to(layer.A).contiguous(), layer.A.requires_grad)
    layer.B = torch.nn.Parameter(B.to(layer.B).contiguous(), layer.B.requires_grad)
    layer.rank = A.shape[1]


def _joins_factors(layer: Any, name: str) -> bool:
    """Any other adapter is PEFT's to merge, into a dense layer."""
    has_bias = layer.base_layer.bias is not None
    return name not in layer.lora_variant and (layer.lora_B[name].bias is None or has_bias)


@torch.no_grad()
def _merge(layer: Any, name: str, safe: bool) -> None:
    base, up, scale = layer.base_layer, layer.lora_B[name], layer.scaling[name]
    A, B = (up.weight * scale).to(base.A), layer.lora_A[name].weight.to(base.B)
    if safe and not bool(A.isfinite().all() & B.isfinite().all()):
        raise ValueError(f"lowrank: expected adapter {name!r} to be finite, but it has inf or NaN")
    _set_factors(base, torch.cat([base.A, A], 1), torch.cat([base.B, B]))
    if up.bias is not None:
        base.bias += up.bias * scale
    layer.merged_adapters.append(name)


@torch.no_grad()
def _unmerge_last(layer: Any) -> None:
    name = layer.merged_adapters.pop()
    if name not in layer.lora_B:  # PEFT leaves a deleted adapter merged too.
        return
    base, up = layer.base_layer, layer.lora_B[name]
    rank = base.rank - up.in_features
    _set_factors(base, base.A[:, :rank].clone(), base.B[:rank].clone())
    if up.bias is not None:
        base.bias -= up.bias * layer.scaling[name]


def plug_into_peft(lora: ModuleType) -> None:
    merge_dense, unmerge_dense = lora.Linear.merge, lora.Linear.unmerge

    @functools.wraps(merge_dense)
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not isinstance(self.base_layer, LowRankLinear):
            return merge_dense(self, safe_merge, adapter_names)
        wanted = lora.check_adapters_to_merge(self, adapter_names)
        names = [name for name in wanted if name in self.lora_B]
        if not all(_joins_factors(self, name) for name in names):
            self.base_layer = self.base_layer.to_linear()
            self.fan_in_fan_out = False
            return merge_dense(self, safe_merge, names)
        for name in names:
            _merge(self, name, safe_merge)

    @functools.wraps(unmerge_dense)
    def unmerge(self: Any) -> None:
        if not (isinstance(self.base_layer, LowRankLinear) and self.merged):
            return unmerge_dense(self)
        while self.merged:
            _unmerge_last(self)

    lora.Linear.merge, lora.Linear.unmerge = merge, unmerge
