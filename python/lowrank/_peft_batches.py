"""Where pickles of an accelerated model look for the class of its LoraModel."""

from .peft._batches import FusedLoraModel

__all__ = ["FusedLoraModel"]
