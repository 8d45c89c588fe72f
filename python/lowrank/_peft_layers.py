"""Where pickles of an accelerated model look for its layers' classes."""

from .peft._layers import SERVED, served_class


def __getattr__(name: str) -> type:
    if name not in SERVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return served_class(name)
