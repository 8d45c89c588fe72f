"""The layers that lowrank.peft swaps in. They keep no copy of an adapter's parameters."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer, LoraModel
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.pytorch_utils import Conv1D

from .._extension import extension
from .._functional import linear
from . import _dora
from ._batches import Batch, FusedLoraModel, TakesBatch, batch_of
from ._ignored_names import guard, unguard
from ._plain import dropout_of, is_hooked, is_plain_call, is_plain_linear, obstacle_in, unpatched
from ._view import Adapter, Viewed, adapters_named, unwatch, watch

__all__ = [
    "LoraLayer",
    "change_class",
    "guard",
    "original_of",
    "reason_to_skip",
    "replacement_for",
    "unguard",
]

# PEFT's layers that return base_layer(x) plus their adapters' products, by the names of ours, which
# pickles use. Another kind of quantized layer joins with a line here, once a test covers it.
SERVED = {
    "FusedLinear": "peft.tuners.lora.layer.Linear",
    "FusedLinear4bit": "peft.tuners.lora.bnb.Linear4bit",
    "FusedLinear8bitLt": "peft.tuners.lora.bnb.Linear8bitLt",
}


_HALVES = (torch.bfloat16, torch.float16)


class FusedLayer(TakesBatch, Viewed):
    """PEFT's LoRA layer, as one call for an adapter or for a whole mixed batch."""

    _original: Any
    _original_forward: Any

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.pop("adapter_names", None)
        batch = batch_of(self) if names is None else Batch(names)
        unusual = args or kwargs or self._disable_adapters or self._view["merged"]
        result = None
        if (
            not unusual
            and self._original.forward is type(self)._original_forward
            and is_plain_call(x)
            and (batch is None or (x.dim() > 1 and 0 < batch.rows == x.shape[0]))
        ):
            result = _compiled(self, x, batch) if is_compiling() else _eager(self, x, batch)
        if result is None:
            return self._original.forward(
                self, x, *args, adapter_names=batch and batch.names, **kwargs
            )
        return result


# These are no methods, since the compiler would guard each of those in every layer. They return
# None for a call that is left to PEFT.
def _eager(layer: Any, x: Tensor, batch: Batch | None) -> Tensor | None:
    names, index = (layer.active_adapters, None) if batch is None else batch.choice_for(x)
    if not (layer.lora_variant and any(name in layer.lora_variant for name in names)):
        result = extension.lora_forward(layer, x, names, index)
        if result is not None:
            return result
    return _fused(layer, x, adapters_named(layer, names), index)


def _compiled(layer: Any, x: Tensor, batch: Batch | None) -> Tensor | None:
    if batch is None:
        return _fused(layer, x, layer._view["active"], None)
    if (index := batch.index_into_view(layer)) is not None:
        return _fused(layer, x, layer._view["loaded"], index.to(x.device))
    names, index = batch.choice_for(x)
    return _fused(layer, x, adapters_named(layer, names), index)


def _fused(
    layer: Any, x: Tensor, choices: Sequence[Adapter | None], index: Tensor | None
) -> Tensor | None:
    """The base layer with all of those adapters, or in each row with the one that `index` picks."""
    base = layer._modules["base_layer"]
    adapters = [own for own in choices if own is not None]
    if not adapters:
        return base(x)
    if any([obstacle_in(own) is not None for own in adapters]):
        return None
    dtype = adapters[0]["up"].weight.dtype
    casts = dtype == torch.float32 and x.dtype in _HALVES and layer.cast_input_dtype_enabled
    if any([own["up"].weight.dtype != dtype for own in adapters]) or not (
        dtype == x.dtype or casts
    ):
        return None
    is_base_hooked = is_hooked(layer._view["base_attributes"] if is_compiling() else vars(base))
    weight = None if is_base_hooked else _plain_weight(base, x)
    if any([own["variant"] is not None for own in adapters]):
        if weight is None or len(adapters) > 1 or index is not None:
            return None
        drops = layer.training and dropout_of(adapters[0]) > 0
        return _dora.forward(adapters[0], x, weight, base.bias, drops)
    if index is not None and any(
        [own["up"].bias is not None or dropout_of(own) > 0 for own in adapters]
    ):
        return None
    terms = {"add": base(x)} if weight is None else {"weight": weight, "bias": base.bias}
    if index is None:
        return _add_each(x, adapters, terms)
    ups = [None if own is None else own["up"].weight for own in choices]
    downs = [None if own is None else own["down"].weight for own in choices]
    scales = [0.0 if own is None else own["scale"] for own in choices]
    return _total(x, ups, downs, terms | {"scale": scales, "index": index})


def _plain_weight(base: Any, x: Tensor) -> Tensor | None:
    """As (out, in), if the base layer's forward is only F.linear with it."""
    is_conv1d = type(base) is Conv1D
    if not is_plain_linear(base, Conv1D if is_conv1d else nn.Linear):
        return None
    weight = base.weight.T if is_conv1d else base.weight
    return weight if _cast_dtype(x) in (weight.dtype, _cast_dtype(weight)) else None


def _add_each(x: Tensor, adapters: list[Adapter], terms: dict[str, Any]) -> Tensor:
    for adapter in adapters:
        up, scale, inputs = adapter["up"], adapter["scale"], x
        if (dropout := dropout_of(adapter)) > 0:
            # Only the half-precision kernels draw a mask. Elsewhere PEFT's own costs no more.
            if x.is_cuda and _cast_dtype(x) in _HALVES:
                terms["dropout"] = dropout
            else:
                terms = {"add": F.linear(x, **terms)} if "weight" in terms else terms
                inputs = adapter["dropout"](x.to(up.weight.dtype))
        if up.bias is not None:
            bias = terms.get("bias")
            terms["bias"] = up.bias * scale if bias is None else up.bias * scale + bias
        terms["scale"] = scale
        terms = {"add": _total(inputs, up.weight, adapter["down"].weight, terms)}
    return terms["add"]


def _cast_dtype(tensor: Tensor) -> torch.dtype:
    """What F.linear would make of it."""
    device = tensor.device.type
    casts = (
        tensor.dtype != torch.float64 and not tensor.is_meta and torch.is_autocast_enabled(device)
    )
    return torch.get_autocast_dtype(device) if casts else tensor.dtype


def _total(x: Tensor, A: Any, B: Any, terms: dict[str, Any]) -> Tensor:
    """Never in place, since a hook may hold the base layer's output, and in that one's dtype."""
    add = terms.get("add")
    if add is None or (
        type(add) is type(x) and add.dtype == _cast_dtype(x) and add.shape[:-1] == x.shape[:-1]
    ):
        return linear(x, A, B, **terms)
    del terms["add"]
    return (add + linear(x, A, B, **terms)).to(add.dtype)


@functools.cache
def served_class(name: str) -> type:
    """It is made when first needed, since a quantized layer's module imports its library."""
    module, _, own = SERVED[name].rpartition(".")
    original = getattr(importlib.import_module(module), own)
    # PEFT's reports and repr() show the name of a class. Pickles use its module and qualified name.
    facts = {"__module__": "lowrank._peft_layers", "__qualname__": name}
    return type(
        own,
        (FusedLayer, original),
        facts | {"_original": original, "_original_forward": unpatched(original)},
    )


_NAMES_BY_ORIGINAL = {original: name for name, original in SERVED.items()}


def replacement_for(kind: type) -> type | None:
    name = _NAMES_BY_ORIGINAL.get(f"{kind.__module__}.{kind.__qualname__}")
    return FusedLoraModel if kind is LoraModel else None if name is None else served_class(name)


def original_of(kind: type) -> type | None:
    return LoraModel if kind is FusedLoraModel else vars(kind).get("_original")


def change_class(module: nn.Module, kind: type) -> None:
    if isinstance(module, Viewed):
        unwatch(module)
    module.__class__ = kind
    if isinstance(module, Viewed):
        watch(module)


def reason_to_skip(layer: Any) -> str | None:
    """Why a LoRA layer must keep its class, if it must."""
    kind = type(layer)
    if not (replacement_for(kind) or original_of(kind)):
        return f"{kind.__module__}.{kind.__name__} is not one of PEFT's plain LoRA linear layers"
    if "forward" in layer.__dict__ or hasattr(layer, "_hf_hook"):
        return (
            "its forward is replaced, as by Accelerate's hooks, which would hide a change of class"
        )
    if getattr(layer.base_layer, "_hf_tp_plan", None):
        return "it is tensor-parallel"
    adapters = [own for own in adapters_named(layer, list(layer.lora_A)) if own is not None]
    is_dense = is_plain_linear(layer.base_layer) or is_plain_linear(layer.base_layer, Conv1D)
    obstacles = [
        obstacle_in(own)
        or (None if own["variant"] is None or is_dense else "DoRA on a base that is not plain")
        for own in adapters
    ]
    return f"its adapters have {obstacles[0]}" if obstacles and all(obstacles) else None
