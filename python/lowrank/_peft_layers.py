"""Where pickles of an accelerated model look for its layers' class."""

from .peft._layers import FusedLinear

__all__ = ["FusedLinear"]
