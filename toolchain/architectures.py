"""Chooses the GPU architectures to build for, as CMake names them."""

import os
import re
from typing import Any

from toolchain import compiler, version_of, warn

# Later GPUs than these compile the PTX.
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX 10.0 12.0"
# The names that torch accepts.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}


def number_of(architecture: str) -> int:
    major, minor = version_of(architecture)
    return 10 * major + minor


def choose_architectures(nvcc: str, torch: dict[str, Any]) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the machine's GPUs, or else the default."""
    known = sorted(set(map(int, re.findall(r"\d+", compiler.ask(nvcc, "--list-gpu-arch")))))
    default = os.environ.get("LOWRANK_DEFAULT_ARCH_LIST") or DEFAULT_ARCHITECTURES
    default = " ".join(entry for entry in default.split() if number_of(entry) in known)

    def nearest(number: int) -> str:
        older = [own for own in known if own < number]
        if number not in known and older:
            warn(f"{nvcc} does not know sm_{number}, so that GPU gets the PTX of sm_{older[-1]}")
            number = older[-1]
        return "{}.{}".format(*divmod(number, 10))

    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if "native" in listed and not torch["gpus"]:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST=native needs a GPU, but torch finds none. {torch['gpu_error']}\n"
            "Name the architectures instead, as in TORCH_CUDA_ARCH_LIST=9.0"
        )
    if torch["gpu_error"] and not listed:
        warn(f"building for {default}, since torch cannot query the GPUs: {torch['gpu_error']}")
    if torch["gpus"] and (not listed or "native" in listed):
        # With the PTX of the newest, the build also runs when it is moved to a later GPU.
        native = " ".join(map(nearest, sorted(map(number_of, torch["gpus"])))) + "+PTX"
        listed = (listed or "native").replace("native", native)
    targets = list(dict.fromkeys(cmake_architectures(listed or default)))
    for target in targets:
        if version_of(target)[0] not in known:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST asks for sm_{version_of(target)[0]}, which {nvcc} does not "
                "know. Set CUDA_HOME to a newer toolkit, or name an older architecture with +PTX."
            )
    return targets


def cmake_architectures(listed: str) -> list[str]:
    """Translates TORCH_CUDA_ARCH_LIST. GPUs that are too old for the kernels are left to ATen."""
    words = listed.replace(";", " ").replace(",", " ").split()
    targets = []
    for entry in " ".join(NAMED_ARCHITECTURES.get(word, word) for word in words).split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected entries like 9.0+PTX, got {entry!r}")
        major, minor, variant, ptx = match.groups()
        if (major, minor, variant) == ("9", "0", ""):
            # It runs on the same GPUs and has wgmma, but newer ones cannot compile its PTX.
            targets += ["90a-real", "90-virtual"] if ptx else ["90a-real"]
        elif number_of(entry) >= 75:
            targets.append(f"{major}{minor}{variant}{'' if ptx else '-real'}")
    if not targets:
        raise SystemExit(
            f"lowrank's kernels need compute capability 7.5 or later, got {listed!r}. Name a later "
            f"one in TORCH_CUDA_ARCH_LIST, {compiler.OR_ELSE}."
        )
    return targets
