"""Imports of the modules that need an optional extra."""

import importlib
from types import ModuleType


def import_with_extra(module: str, dependency: str) -> ModuleType:
    """Imports one of lowrank's modules, or says which extra brings the package that it needs."""
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != dependency:
            raise
        extra = dependency.replace("_", "-")
        raise ImportError(
            f"lowrank needs {dependency} for this: pip install 'torch-lowrank[{extra}]'"
        ) from error
