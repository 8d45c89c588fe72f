"""Loads the compiled extension, if it was built for this torch."""

import json
import os
from pathlib import Path
from typing import Any

import torch

REBUILD = (
    "pip install --force-reinstall --no-deps --no-cache-dir <lowrank's source path or git URL>"
)


def _read_build() -> dict[str, Any]:
    try:
        build: dict[str, Any] = json.loads(Path(__file__).with_name("_build.json").read_text())
    except FileNotFoundError:
        raise ImportError(f"lowrank's extension is not built. Run: {REBUILD}") from None
    # C++ autograd is not part of torch's stable ABI.
    same_minor = build["torch"].split(".")[:2] == torch.__version__.split(".")[:2]
    lacks_cuda = bool(build["architectures"]) and torch.version.cuda is None
    if not same_minor or lacks_cuda:
        raise ImportError(
            f"lowrank was built for torch {build['torch']}, but torch {torch.__version__} is "
            f"installed. Build it again: {REBUILD}"
        )
    return build


BUILD = _read_build()

from . import _C as extension  # noqa: E402

try:
    extension.set_schedule(os.environ.get("LOWRANK_SCHEDULE") or "auto")
except ValueError as error:
    raise ValueError(f"{error} from LOWRANK_SCHEDULE") from None

__all__ = ["BUILD", "extension"]
