"""What setup.py needs to know: the user's torch, a CUDA compiler, and the GPUs to build for."""

import re
import sys


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def warn(message: str) -> None:
    print(f"lowrank: {message}", file=sys.stderr)
