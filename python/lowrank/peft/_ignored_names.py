"""Refuses ``adapter_names`` where transformers would drop them, and give all rows one adapter."""

import functools
from typing import Any

from peft.tuners.lora import LoraModel
from torch import nn
from transformers import PreTrainedModel

from ._batches import TakesBatch


def _refuse_names(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("adapter_names") is not None:
        raise ValueError(
            "lowrank: expected adapter_names only for a PeftModel, but "
            f"this {type(model).__name__} holds its adapters itself, and would ignore the names"
        )


def guard(model: nn.Module) -> None:
    """Only PEFT's own wrapper passes the names on to the layers."""
    unguard(model)
    if not any(isinstance(module, LoraModel) for module in model.modules()):
        outermost = next((own for own in model.modules() if isinstance(own, PreTrainedModel)), None)
        if outermost is not None:
            outermost.register_forward_pre_hook(_refuse_names, with_kwargs=True)


def unguard(model: nn.Module) -> None:
    for module in model.modules():
        for key in [key for key, own in module._forward_pre_hooks.items() if own is _refuse_names]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def _guard_continuous_batching() -> None:
    try:
        from transformers.generation import ContinuousMixin
    except ImportError:  # An older transformers has no continuous batching.
        return
    original = ContinuousMixin.generate_batch

    @functools.wraps(original)
    def generate_batch(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adapter_names") is not None and any(
            isinstance(module, TakesBatch) for module in self.modules()
        ):
            raise ValueError(
                "lowrank: expected no adapter_names for generate_batch, which would give every "
                "request the active adapter. Use generate(adapter_names=...)"
            )
        return original(self, *args, **kwargs)

    ContinuousMixin.generate_batch = generate_batch


_guard_continuous_batching()
