"""Imports of the modules that need an optional extra."""

import importlib
from types import ModuleType

import torch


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
    except AttributeError as error:
        if error.obj is not torch.jit:
            raise
        raise ImportError(
            f"lowrank needs {dependency} for this, but the installed one uses torch.jit."
            f"{error.name}, which torch {torch.__version__} does not have. Install a later "
            f"{dependency} if there is one, or else an earlier torch."
        ) from error
