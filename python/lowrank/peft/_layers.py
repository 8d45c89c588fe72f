"""The layers that lowrank.peft swaps in. They keep no copy of an adapter's parameters."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._extension import extension
from .._functional import linear
from . import _dora
from ._batches import Batch, FusedLoraModel, TakesBatch, batch_of
from ._plain import is_plain_call, unpatched
from ._switches import Switches, unwatch, watch

__all__ = ["LoraLayer", "change_class", "original_of", "reason_to_skip", "replacement_for"]

# PEFT's layers that return base_layer(x) plus their adapters' products, by the names of ours, which
# pickles use. Another kind of quantized layer joins with a line here, once a test covers it.
SERVED = {
    "FusedLinear": "peft.tuners.lora.layer.Linear",
    "FusedLinear4bit": "peft.tuners.lora.bnb.Linear4bit",
    "FusedLinear8bitLt": "peft.tuners.lora.bnb.Linear8bitLt",
}


class _Recipe(NamedTuple):
    """What of a layer decides how it is computed. The compiler takes it as a constant."""

    names: tuple[str, ...]  # Those that the layer has.
    biased: tuple[str, ...]
    dropping: tuple[str, ...]
    draws_dropout: bool
    base: str  # The class of a plain base layer, or "".
    is_dora: bool


class FusedLayer(TakesBatch, Switches):
    """PEFT's LoRA layer, as one call for an adapter or for a whole mixed batch."""

    _original: Any
    _original_forward: Any

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.pop("adapter_names", None)
        batch = batch_of(self) if names is None else Batch(names)
        unusual = args or kwargs or self._disable_adapters or self._frozen_merged["names"]
        result = None
        if not unusual and is_plain_call(x):
            if batch is None:
                result = _fused(self, x, list(self._frozen_active["names"]), None)
            elif x.dim() > 1 and 0 < batch.rows == x.shape[0]:
                result = _fused(self, x, *batch.choice_for(x))
        if result is None:
            return self._original.forward(
                self, x, *args, adapter_names=batch and batch.names, **kwargs
            )
        return result

    @torch.compiler.assume_constant_result
    def _recipe(
        self: Any,
        names: tuple[str, ...],
        dtype: torch.dtype,
        cast: torch.dtype,
        device: torch.device,
        mixed: bool,
    ) -> tuple[Any, ...] | None:
        if not (
            _has_pefts_forward(self)
            and extension.lora_has_plain_adapters(self, list(names), dtype, mixed)
        ):
            return None
        names = tuple(name for name in names if name in self.lora_A)
        base = self.base_layer
        is_plain = extension.lora_has_plain_base(self) and cast in (
            base.weight.dtype,
            _cast_dtype(base.weight),
        )
        is_dora = any(name in self.lora_variant for name in names)
        if is_dora and not (
            is_plain and len(names) == 1 and not mixed and _dora.is_plain(self, names[0])
        ):
            return None
        return tuple(
            _Recipe(
                names,
                tuple(name for name in names if self.lora_B[name].bias is not None),
                tuple(name for name in names if type(self.lora_dropout[name]) is nn.Dropout),
                extension.lora_draws_dropout(device, cast),
                type(base).__name__ if is_plain else "",
                is_dora,
            )
        )


# These are no methods, since the compiler would guard each of those in every layer.
def _has_pefts_forward(layer: Any) -> bool:
    return layer._original.forward is type(layer)._original_forward


def _fused(layer: Any, x: Tensor, names: list[str], index: Tensor | None) -> Tensor | None:
    has_variant = layer.lora_variant and any(name in layer.lora_variant for name in names)
    # The extension computes the usual call itself, since it reads the adapters far quicker.
    if not (has_variant or is_compiling()) and _has_pefts_forward(layer):
        result = extension.lora_forward(layer, x, names, index)
        if result is not None:
            return result
    # The compiler guards all that is read here, but nothing that the recipe is made from.
    cast = _cast_dtype(x)
    found = layer._recipe(tuple(names), x.dtype, cast, x.device, index is not None)
    if found is None:
        return None
    recipe = _Recipe(*found)
    base = layer._modules["base_layer"]
    if not recipe.base:
        terms = {"add": base(x)}
    else:
        weight = base.weight if recipe.base == "Linear" else base.weight.T
        if recipe.is_dora:
            return _dora.forward(layer, recipe.names[0], x, weight, base.bias)
        terms = {"weight": weight, "bias": base.bias}
    if index is None:
        return _active(layer, x, recipe, terms)
    ups, downs = (
        [_part(layer, table, name).weight if name in recipe.names else None for name in names]
        for table in ("lora_B", "lora_A")
    )
    scales = [layer.scaling[name] if name in recipe.names else 0.0 for name in names]
    return _total(x, ups, downs, terms | {"scale": scales, "index": index})


def _part(layer: Any, table: str, name: str) -> Any:
    return layer._modules[table]._modules[name]


def _active(layer: Any, x: Tensor, recipe: _Recipe, terms: dict[str, Any]) -> Tensor:
    for name in recipe.names:
        up, scale, inputs = _part(layer, "lora_B", name), layer.scaling[name], x
        if name in recipe.dropping and (dropout := _part(layer, "lora_dropout", name)).training:
            if recipe.draws_dropout:
                terms["dropout"] = dropout.p
            else:
                terms = {"add": F.linear(x, **terms)} if "weight" in terms else terms
                inputs = dropout(x)
        if name in recipe.biased:
            bias = terms.get("bias")
            terms["bias"] = up.bias * scale if bias is None else up.bias * scale + bias
        terms["scale"] = scale
        terms = {"add": _total(inputs, up.weight, _part(layer, "lora_A", name).weight, terms)}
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
    if isinstance(module, Switches):
        unwatch(module)
    module.__class__ = kind
    if isinstance(module, Switches):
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
    served = (
        name not in layer.lora_variant
        or (isinstance(layer, Linear) and _dora.is_plain(layer, name))
        for name in layer.lora_A
    )
    if len(layer.lora_A) > 0 and not any(served):
        return "each of its adapters is a LoRA variant other than DoRA on a dense layer"
    return None
