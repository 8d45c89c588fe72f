"""Saving and opening Hugging Face models that have low-rank layers."""

import importlib
from os import PathLike
from types import ModuleType
from typing import Any

from .._optional import import_with_extra
from . import saving


def from_pretrained(path: str | PathLike[str], **options: Any) -> Any:
    """Opens what ``save_pretrained`` of a compressed Hugging Face model wrote.

    ``options`` are those of transformers' ``from_pretrained``. No dense layer is ever allocated.
    """
    return import_with_extra("_transformers.loading", "transformers").load(path, options)


def plug_into_transformers(modeling: ModuleType) -> None:
    """From here on, transformers itself saves and opens models with low-rank layers."""
    # Before version 5 it has neither the same hooks nor the same arguments.
    if int(importlib.import_module("transformers").__version__.partition(".")[0]) < 5:
        return
    modeling.PreTrainedModel.save_pretrained = saving.with_record(
        modeling.PreTrainedModel.save_pretrained
    )
    importlib.import_module(".loading", __name__)
