"""The layer that lowrank.peft swaps in. It keeps no copy of an adapter's parameters."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from ._extension import extension
from ._functional import linear
from ._peft_batches import Batch, FusedLoraModel, TakesBatch

__all__ = ["REPLACEMENTS", "LoraLayer", "reason_to_skip"]

_HALF = (torch.float16, torch.bfloat16)
_Pairs = dict[str, tuple[Any, Any]]


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether leaving out the module's call leaves out only that class's arithmetic."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__  # Accelerate's hooks, as in offloading.
    )


def _does_nothing(dropout: nn.Module) -> bool:
    return _is_plain(dropout, nn.Identity) or (
        _is_plain(dropout, nn.Dropout) and not dropout.training
    )


class FusedLinear(TakesBatch, Linear):
    """PEFT's LoRA layer, with one launch for an adapter or for a whole mixed batch.

    A call goes to the first that takes it: the extension, which takes only the usual call but is
    several times quicker about it; the methods here; PEFT.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.pop("adapter_names", None)
        batch = self.lowrank_batch if names is None else Batch(names)
        unusual = args or kwargs or self._disable_adapters or self.merged_adapters
        result = None
        if not (unusual or _has_global_hooks()):
            if batch is None:
                result = self._fused(x, list(self.active_adapters), None)
            elif x.dim() > 1 and 0 < len(batch.names) == x.shape[0]:
                result = self._fused(x, batch.unique, batch.index_for(x))
        if result is None:
            return super().forward(x, *args, adapter_names=batch and batch.names, **kwargs)
        return result

    def _fused(self, x: Tensor, names: list[str], index: Tensor | None) -> Tensor | None:
        if self.lora_variant and any(name in self.lora_variant for name in names):
            return None
        result = None if is_dynamo_compiling() else extension.lora_forward(self, x, names, index)
        if result is not None:
            return result
        pairs = self._pairs(x, names)
        if not pairs:
            return None
        return self._active(x, pairs) if index is None else self._mixed(x, pairs, names, index)

    def _pairs(self, x: Tensor, names: list[str]) -> _Pairs | None:
        """The up and down modules of the adapters that are here. None if any needs PEFT's code."""
        ups, downs = self.lora_B, self.lora_A
        pairs = {name: (ups[name], downs[name]) for name in names if name in downs}
        for up, down in pairs.values():
            if not (_is_plain(up, nn.Linear) and _is_plain(down, nn.Linear) and down.bias is None):
                return None
        dtypes = {part.weight.dtype for pair in pairs.values() for part in pair}
        fits = dtypes == {x.dtype} or (dtypes == {torch.float32} and x.dtype in _HALF)
        return pairs if fits else None

    def _active(self, x: Tensor, pairs: _Pairs) -> Tensor:
        result = self.base_layer(x)
        for name, (up, down) in pairs.items():
            scale = self.scaling[name]
            bias = None if up.bias is None else up.bias * scale
            inputs = self.lora_dropout[name](x)
            result = _add_to(result, inputs, up.weight, down.weight, bias, scale, None)
        return result

    def _mixed(self, x: Tensor, pairs: _Pairs, names: list[str], index: Tensor) -> Tensor | None:
        for name, (up, _) in pairs.items():
            if up.bias is not None or not _does_nothing(self.lora_dropout[name]):
                return None
        ups = [pairs[name][0].weight if name in pairs else None for name in names]
        downs = [pairs[name][1].weight if name in pairs else None for name in names]
        scales = [self.scaling.get(name, 0.0) for name in names]
        return _add_to(self.base_layer(x), x, ups, downs, None, scales, index)


def _add_to(
    result: Tensor, x: Tensor, A: Any, B: Any, bias: Tensor | None, scale: Any, index: Tensor | None
) -> Tensor:
    """Never in place: a hook on the base layer may hold its output."""
    dtype = result.dtype
    if dtype == x.dtype or (not x.is_meta and torch.is_autocast_enabled(x.device.type)):
        total = linear(x, A, B, bias, scale=scale, add=result, index=index)
    else:
        total = result + linear(x, A, B, bias, scale=scale, index=index)
    return total if total.dtype == dtype else total.to(dtype)


REPLACEMENTS: dict[type, type] = {Linear: FusedLinear, LoraModel: FusedLoraModel}


def reason_to_skip(layer: Any) -> str | None:
    """Why a LoRA layer must keep its class, if it must."""
    if type(layer) not in (Linear, FusedLinear):
        return f"{type(layer).__module__}.{type(layer).__name__} is not PEFT's plain LoRA Linear"
    if "forward" in layer.__dict__ or hasattr(layer, "_hf_hook"):
        return (
            "its forward is replaced, as by Accelerate's hooks, which would hide a change of class"
        )
    if getattr(layer.base_layer, "_hf_tp_plan", None):
        return "it is tensor-parallel"
    if len(layer.lora_A) > 0 and all(name in layer.lora_variant for name in layer.lora_A):
        return "each of its adapters is a LoRA variant, such as DoRA"
    return None
