"""The classes that lowrank.peft swaps in.

They hold no state: an adapter's parameters are read at every call, since hot swaps and fused
optimizers change them behind any cache.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ._functional import linear

__all__ = ["REPLACEMENTS", "LoraLayer", "reason_to_skip"]

_HALF = (torch.float16, torch.bfloat16)
_LINEAR = frozenset([nn.Linear])
_DROPOUT = frozenset([nn.Identity, nn.Dropout])
# A captured graph reads its index for as long as it lives, which nothing here can see.
_captured_indices: dict[int, Tensor] = {}


def _plain_states(modules: list[nn.Module], kinds: frozenset[type]) -> list[dict[str, Any]] | None:
    """The modules' attributes, if leaving out their calls leaves out nothing but arithmetic."""
    states = [module.__dict__ for module in modules if type(module) in kinds]
    for state in states:
        if (
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "forward" in state  # Accelerate's hooks, as in offloading.
        ):
            return None
    return states if len(states) == len(modules) else None


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _make_index(names: tuple[str, ...], device: torch.device) -> tuple[list[str], Tensor]:
    unique = list(dict.fromkeys(names))
    return unique, torch.tensor(
        [unique.index(name) for name in names], dtype=torch.int32, device=device
    )


@functools.lru_cache(maxsize=256)
def _cached_index(names: tuple[str, ...], device: torch.device) -> tuple[list[str], Tensor]:
    with torch.inference_mode(False):
        return _make_index(names, device)


def _index_of(names: Sequence[str], device: torch.device) -> tuple[list[str], Tensor]:
    """The adapters of a batch and each row's place among them, built once for all layers."""
    if torch.compiler.is_compiling():
        return _make_index(tuple(names), device)
    unique, index = _cached_index(tuple(names), device)
    if index.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_indices[id(index)] = index
    return unique, index


class FusedLinear(Linear):
    """PEFT's LoRA layer, with one launch for an adapter or for a whole mixed batch.

    It reads the modules' dictionaries directly: ModuleDict, Module.__getattr__ and PEFT's
    properties would together take several times as long as the launch.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.get("adapter_names")
        unusual = args or len(kwargs) > ("adapter_names" in kwargs)
        result = None
        if not (unusual or self._disable_adapters or self.merged_adapters or _has_global_hooks()):
            result = self._active(x) if names is None else self._mixed(x, names)
        return super().forward(x, *args, **kwargs) if result is None else result

    def _weights(self, names: list[str], x: Tensor) -> tuple[list[Any], list[Any]] | None:
        """Each adapter's A and B in turn, and their biases. None if any needs PEFT's code."""
        ups, downs = self._modules["lora_B"]._modules, self._modules["lora_A"]._modules
        states = _plain_states(
            [part for name in names for part in (ups[name], downs[name])], _LINEAR
        )
        if not states or (self.lora_variant and any(name in self.lora_variant for name in names)):
            return None
        parameters = [state["_parameters"] for state in states]
        try:
            weights = [own["weight"] for own in parameters]
            biases = [own["bias"] for own in parameters]
        except KeyError:  # FSDP keeps them as plain attributes.
            return None
        dtype, *others = {weight.dtype for weight in weights}
        if others or not (dtype == x.dtype or (dtype == torch.float32 and x.dtype in _HALF)):
            return None
        return weights, biases

    def _active(self, x: Tensor) -> Tensor | None:
        held = self._modules["lora_A"]._modules
        names = [name for name in self.active_adapters if name in held]
        found = self._weights(names, x)
        if found is None or any(bias is not None for bias in found[1][1::2]):
            return None
        weights, biases = found
        result = self._modules["base_layer"](x)
        for i, name in enumerate(names):
            scale, bias = self.scaling[name], biases[2 * i]
            inputs = x if self._is_without_dropout([name]) else self.lora_dropout[name](x)
            bias = None if bias is None else bias * scale
            result = _add_to(result, inputs, weights[2 * i], weights[2 * i + 1], bias, scale, None)
        return result

    def _is_without_dropout(self, names: list[str]) -> bool:
        dropouts = self._modules["lora_dropout"]._modules
        states = _plain_states([dropouts[name] for name in names], _DROPOUT)
        return states is not None and not [s for s in states if s["training"] and "p" in s]

    def _mixed(self, x: Tensor, names: Sequence[str]) -> Tensor | None:
        if x.dim() < 2 or len(names) != x.shape[0] or not names:
            return None
        unique, index = _index_of(names, x.device)
        held = self._modules["lora_A"]._modules
        present = [name for name in unique if name in held]
        found = self._weights(present, x)
        if (
            found is None
            or [b for b in found[1] if b is not None]
            or not self._is_without_dropout(present)
        ):
            return None
        ups, downs = found[0][::2], found[0][1::2]
        if len(present) < len(unique):
            for slot in [slot for slot, name in enumerate(unique) if name not in held]:
                ups.insert(slot, None)
                downs.insert(slot, None)
        scaling = self.scaling
        scales = [scaling.get(name, 0.0) for name in unique]
        return _add_to(self._modules["base_layer"](x), x, ups, downs, None, scales, index)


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


class _WithoutAdapterParts:
    """A LoraModel whose modules() leaves out the adapters' own lora_A, lora_B and dropout."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found = list(dict.fromkeys(self._walk(model, [])))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def modules(self) -> Iterator[nn.Module]:
        return iter(self._found)

    @classmethod
    def _walk(cls, module: nn.Module, found: list[nn.Module]) -> list[nn.Module]:
        found.append(module)
        children = module._modules
        for child in [children["base_layer"]] if type(module) is FusedLinear else children.values():
            if child is not None:
                cls._walk(child, found)
        return found


class FusedLoraModel(LoraModel):
    """To hand out ``adapter_names``, PEFT walks every module twice a step. With eight adapters
    nine in ten are the adapters' own parts, so its code is given a walk without them."""

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is None:
            return super()._enable_peft_forward_hooks(*args, **kwargs)
        return LoraModel._enable_peft_forward_hooks(_WithoutAdapterParts(self), *args, **kwargs)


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
