"""Which adapters of a layer are active and merged, in a form that is cheap to guard.

torch.compile skips the guards of modules whose dictionaries have not changed, but not if a guard
looks into a list, and PEFT keeps these names in lists. So a changed layer also has each list as a
tuple in a dictionary. The list itself renews that tuple, so no change can leave it stale.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

# PEFT's attributes, and ours that go with them.
_COPIES = {"_active_adapter": "_frozen_active", "merged_adapters": "_frozen_merged"}


def _renewing(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "_Names", *args: Any, **kwargs: Any) -> Any:
        try:
            return change(self, *args, **kwargs)
        finally:
            self.frozen["names"] = tuple(self)

    return method


class _Names(list[str]):
    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.frozen = {"names": tuple(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


for _name in (
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
    *("__delitem__", "__iadd__", "__imul__", "__setitem__"),
):
    setattr(_Names, _name, _renewing(getattr(list, _name)))


class Switches(nn.Module):
    """A LoRA layer that keeps its lists of names frozen too."""

    _frozen_active: dict[str, tuple[str, ...]]
    _frozen_merged: dict[str, tuple[str, ...]]

    @property
    def merged(self) -> bool:
        """PEFT's forward asks this, and the compiler cannot take bool() of a subclass of list."""
        return bool(self._frozen_merged["names"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _COPIES:
            is_one = isinstance(value, str)
            value = value if is_one else _Names(value)
            vars(self)[_COPIES[name]] = {"names": (value,)} if is_one else value.frozen
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch(self)


def watch(layer: nn.Module) -> None:
    """For a layer that has just become a `Switches`."""
    for name in _COPIES:
        setattr(layer, name, getattr(layer, name))


def unwatch(layer: nn.Module) -> None:
    state = vars(layer)
    for name, copy in _COPIES.items():
        del state[copy]
        if isinstance(state[name], _Names):
            state[name] = list(state[name])
