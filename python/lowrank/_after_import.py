"""Runs a function once someone else has imported a module.

lowrank plugs into modules that take seconds to import, so it never imports them for that alone.
"""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_ACTIONS: dict[str, Callable[[ModuleType], object]] = {}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _ACTIONS[self.name](module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _ACTIONS else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _ACTIONS:
        sys.meta_path.insert(0, _Finder())
    _ACTIONS[name] = action
