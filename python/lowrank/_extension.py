"""Loads the compiled extension, if it was built for this torch."""

import importlib.machinery
import json
import sys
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

try:
    from . import _C as extension
except ImportError as error:
    built = [path.name for path in Path(__file__).parent.glob("_C.*.so")]
    wanted = f"_C{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    cause = (
        f"does not load: {error}"
        if wanted in built
        else f"was built for another Python, or not at all: Python {sys.version.split()[0]} "
        f"needs {wanted}, but there is {', '.join(built) or 'none'}"
    )
    raise ImportError(f"lowrank's extension {cause}. Build it again: {REBUILD}") from None

extension.get_schedule()  # Refuses a wrong LOWRANK_SCHEDULE now, and not at some later call.

__all__ = ["BUILD", "extension"]
