"""What a compressed Hugging Face model keeps in its config. It is a stored format."""

import sys
from collections.abc import Collection
from typing import Any

from torch import nn

from ..nn import LowRankLinear

METHOD = "lowrank"
VERSION = 1


def _pretrained_models(model: nn.Module) -> list[Any]:
    """Each comes before those that it holds."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def _ranks_of(model: nn.Module) -> dict[str, int]:
    return {name: own.rank for name, own in model.named_modules() if isinstance(own, LowRankLinear)}


def untie(model: nn.Module) -> None:
    """transformers would tie a weight that is no longer there."""

    def without(ties: Any, keys: Collection[str]) -> Any:
        return {
            target: source
            for target, source in ties.items()
            if target not in keys and source not in keys
        }

    for own in _pretrained_models(model):
        keys = {f"{name}.weight" for name in _ranks_of(own)}
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if ties := getattr(own, attribute, None):
                setattr(own, attribute, without(ties, keys))


def note_ranks(model: nn.Module) -> None:
    untie(model)
    for own in _pretrained_models(model)[:1]:
        if ranks := _ranks_of(own):
            own.config.quantization_config = {
                "quant_method": METHOD,
                "version": VERSION,
                "ranks": ranks,
            }
