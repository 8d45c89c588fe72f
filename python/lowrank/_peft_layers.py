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
# A captured graph reads its index for as long as it lives, which nothing here can see.
_captured_indices: dict[int, Tensor] = {}


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether leaving out the call of this module leaves out nothing but its arithmetic."""
    state = module.__dict__
    return type(module) is kind and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state  # Accelerate's hooks, as in offloading.
        or "_hf_hook" in state
    )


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
    """PEFT's LoRA layer, with one launch for an adapter or for a whole mixed batch."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = kwargs.get("adapter_names")
        unusual = args or len(kwargs) > ("adapter_names" in kwargs)
        result = None
        if not (unusual or self.disable_adapters or self.merged or _has_global_hooks()):
            result = self._active(x) if names is None else self._mixed(x, names)
        return super().forward(x, *args, **kwargs) if result is None else result

    def _pairs(self, names: Sequence[str], x: Tensor) -> list[Any] | None:
        """(A, B, bias, dropout) or None for each name. None if any adapter needs PEFT's code."""
        # ModuleDict and Module.__getattr__ would take longer than the launch.
        downs, ups, dropouts = (
            self._modules[key]._modules for key in ("lora_A", "lora_B", "lora_dropout")
        )
        pairs: list[Any] = []
        for name in names:
            if name not in downs:
                pairs.append(None)
                continue
            down, up, dropout = downs[name], ups[name], dropouts[name]
            if name in self.lora_variant or not (
                _is_plain(down, nn.Linear) and _is_plain(up, nn.Linear)
            ):
                return None
            # FSDP keeps weights as plain attributes.
            A, B = up._parameters.get("weight"), down._parameters.get("weight")
            if (
                A is None
                or B is None
                or A.dtype != B.dtype
                or down._parameters.get("bias") is not None
            ):
                return None
            if A.dtype != x.dtype and not (A.dtype == torch.float32 and x.dtype in _HALF):
                return None
            idle = _is_plain(dropout, nn.Identity) or (
                not dropout.training and _is_plain(dropout, nn.Dropout)
            )
            pairs.append((A, B, up._parameters.get("bias"), None if idle else dropout))
        return pairs

    def _active(self, x: Tensor) -> Tensor | None:
        names = self.active_adapters
        pairs = self._pairs(names, x)
        if pairs is None:
            return None
        result = self._modules["base_layer"](x)
        for name, pair in zip(names, pairs, strict=True):
            if pair is not None:
                A, B, bias, dropout = pair
                scale = self.scaling[name]
                inputs = x if dropout is None else dropout(x)
                result = _add_to(
                    result, inputs, A, B, None if bias is None else bias * scale, scale, None
                )
        return result

    def _mixed(self, x: Tensor, names: Sequence[str]) -> Tensor | None:
        if x.dim() < 2 or len(names) != len(x) or not names:
            return None
        unique, index = _index_of(names, x.device)
        pairs = self._pairs(unique, x)
        present = [pair for pair in pairs or () if pair is not None]
        if pairs is None or not present:
            return None
        dtype = present[0][0].dtype
        if any(
            A.dtype != dtype or bias is not None or dropout is not None
            for A, _, bias, dropout in present
        ):
            return None
        ups = [pair and pair[0] for pair in pairs]
        downs = [pair and pair[1] for pair in pairs]
        scales = [self.scaling.get(name, 0.0) for name in unique]
        return _add_to(self._modules["base_layer"](x), x, ups, downs, None, scales, index)


def _add_to(
    result: Tensor, x: Tensor, A: Any, B: Any, bias: Tensor | None, scale: Any, index: Tensor | None
) -> Tensor:
    """Never in place: a hook on the base layer may hold its output."""
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    if result.dtype == (torch.get_autocast_dtype(kind) if autocast else x.dtype):
        return linear(x, A, B, bias, scale=scale, add=result, index=index)
    return (result + linear(x, A, B, bias, scale=scale, index=index)).to(result.dtype)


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
