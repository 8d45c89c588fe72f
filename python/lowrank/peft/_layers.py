"""The layer that lowrank.peft swaps in. It keeps no copy of an adapter's parameters.

A call is fused only if it is known to be the plain one, and PEFT's own code serves all others.
_is_plain_call() judges the call's surroundings, and csrc/python/lora.cpp the layer's modules.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from transformers.pytorch_utils import Conv1D

from .._extension import extension
from .._functional import linear
from ._batches import Batch, FusedLoraModel, TakesBatch, batch_of

__all__ = ["REPLACEMENTS", "LoraLayer", "reason_to_skip"]

# The modes of `with torch.device(...)` and of torch.export, which change no arithmetic.
_HARMLESS_MODES = ("torch.utils._device", "torch.fx.", "torch._export.")
_TRACED_TENSORS = ("FakeTensor", "FunctionalTensor")


def _unpatched(kind: type) -> Any:
    """A class's forward, or None if it is not the one that its own module defined."""
    forward = kind.__dict__["forward"]
    return (
        forward if getattr(forward, "__globals__", {}).get("__name__") == kind.__module__ else None
    )


_LINEAR, _CONV1D, _DROPOUT, _IDENTITY, _PEFT = map(
    _unpatched, (nn.Linear, Conv1D, nn.Dropout, nn.Identity, Linear)
)


def _is_plain_call(x: Any) -> bool:
    """Whether nothing outside the layer could notice, or change, what its modules compute."""
    if (
        F.linear is not torch._C._nn.linear
        or nn.Linear.forward is not _LINEAR
        or Conv1D.forward is not _CONV1D
        or nn.Dropout.forward is not _DROPOUT
        or nn.Identity.forward is not _IDENTITY
        or Linear.forward is not _PEFT
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return False
    if torch._C._is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():
            if not type(mode).__module__.startswith(_HARMLESS_MODES):
                return False
    if is_compiling():
        plain = type(x) in (Tensor, nn.Parameter) or type(x).__name__ in _TRACED_TENSORS
    else:
        plain = type(x) in (Tensor, nn.Parameter) and not torch._C._len_torch_dispatch_stack()
    return plain and not x.is_nested and x.layout is torch.strided


class FusedLinear(TakesBatch, Linear):
    """PEFT's LoRA layer, as one call for an adapter or for a whole mixed batch."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.pop("adapter_names", None)
        batch = batch_of(self) if names is None else Batch(names)
        unusual = args or kwargs or self._disable_adapters or self.merged_adapters
        result = None
        if not unusual and _is_plain_call(x):
            if batch is None:
                result = self._fused(x, list(self.active_adapters), None)
            elif x.dim() > 1 and 0 < len(batch.names) == x.shape[0]:
                result = self._fused(x, batch.unique, batch.index_for(x))
        if result is None:
            return Linear.forward(self, x, *args, adapter_names=batch and batch.names, **kwargs)
        return result

    def _fused(self, x: Tensor, names: list[str], index: Tensor | None) -> Tensor | None:
        if self.lora_variant and any(name in self.lora_variant for name in names):
            return None
        # The extension computes the usual call itself, since it reads the adapters far quicker.
        result = None if is_compiling() else extension.lora_forward(self, x, names, index)
        if result is not None:
            return result
        if is_dynamo_compiling():
            # The verdict below becomes a constant, and reading the flags makes Dynamo guard them.
            [bool(dropout.training) for dropout in self.lora_dropout.values()]
        if not self._has_plain_adapters(tuple(names), x.dtype, index is not None):
            return None
        base = self.base_layer
        if self._has_plain_base() and _cast_dtype(base.weight) == _cast_dtype(x):
            weight = base.weight if type(base) is nn.Linear else base.weight.T
            terms = {"weight": weight, "bias": base.bias}
        else:
            terms = {"add": base(x)}
        return (
            self._active(x, names, terms) if index is None else self._mixed(x, names, index, terms)
        )

    @torch.compiler.assume_constant_result
    def _has_plain_adapters(self, names: tuple[str, ...], dtype: torch.dtype, mixed: bool) -> bool:
        return extension.lora_has_plain_adapters(self, list(names), dtype, mixed)

    @torch.compiler.assume_constant_result
    def _has_plain_base(self) -> bool:
        return extension.lora_has_plain_base(self)

    def _active(self, x: Tensor, names: list[str], terms: dict[str, Any]) -> Tensor:
        for name in names:
            if name not in self.lora_A:
                continue
            up, scale = self.lora_B[name], self.scaling[name]
            dropout = self.lora_dropout[name]
            if up.bias is not None:
                bias = terms.get("bias")
                terms["bias"] = up.bias * scale if bias is None else up.bias * scale + bias
            if dropout.training and type(dropout) is nn.Dropout:
                terms["dropout"] = dropout.p
            terms = {"add": _total(x, up.weight, self.lora_A[name].weight, scale, None, terms)}
        return terms["add"]

    def _mixed(self, x: Tensor, names: list[str], index: Tensor, terms: dict[str, Any]) -> Tensor:
        ups, downs = (
            [modules[name].weight if name in modules else None for name in names]
            for modules in (self.lora_B, self.lora_A)
        )
        return _total(x, ups, downs, [self.scaling.get(name, 0.0) for name in names], index, terms)


# PEFT's reports and repr() show the name of a class. Pickles use its module and qualified name.
FusedLinear.__name__ = Linear.__name__
FusedLinear.__module__ = "lowrank._peft_layers"


def _cast_dtype(tensor: Tensor) -> torch.dtype:
    """What F.linear would make of it."""
    device = tensor.device.type
    casts = (
        tensor.dtype != torch.float64 and not tensor.is_meta and torch.is_autocast_enabled(device)
    )
    return torch.get_autocast_dtype(device) if casts else tensor.dtype


def _total(x: Tensor, A: Any, B: Any, scale: Any, index: Any, terms: dict[str, Any]) -> Tensor:
    """Never in place, since a hook on the base layer may hold its output, and in that one's dtype."""
    add, dtype = terms.get("add"), _cast_dtype(x)
    if add is None or (
        type(add) is type(x) and add.dtype == dtype and add.shape[:-1] == x.shape[:-1]
    ):
        return linear(x, A, B, scale=scale, index=index, **terms)
    return (add + linear(x, A, B, scale=scale, index=index, **terms | {"add": None})).to(add.dtype)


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
