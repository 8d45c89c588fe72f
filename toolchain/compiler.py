"""Finds nvcc, or else gets NVIDIA's wheels of it."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from toolchain import version_of, warn

OLDEST_NVCC = (12, 6)
OLDEST_WHEELS = (13, 0)  # Before it, NVIDIA's wheel has ptxas but no nvcc.
OR_ELSE = "or set LOWRANK_NO_KERNELS=1 for a build that is no faster than PyTorch"


def ask(nvcc: str, question: str) -> str:
    return subprocess.run([nvcc, question], capture_output=True, text=True, check=True).stdout


def release_of(nvcc: str) -> tuple[int, ...]:
    return version_of(ask(nvcc, "--version").partition("release")[2])


def why_unfit(nvcc: str, torch_cuda: str) -> str:
    """Torch's headers do not compile with a newer major version, which needs a newer driver."""
    release = release_of(nvcc)
    found = "{} is CUDA {}.{}".format(nvcc, *release)
    if release < OLDEST_NVCC:
        return "{}, but lowrank needs {}.{} or later".format(found, *OLDEST_NVCC)
    if release[0] > version_of(torch_cuda)[0]:
        return f"{found}, but torch was built for CUDA {torch_cuda}"
    return ""


def find_nvcc(torch_cuda: str, cache: Path) -> list[str]:
    """The command, with the flags of CUDACXX. A compiler that the user names is the only choice."""
    home = os.environ.get("CUDA_HOME")
    named = {"CUDACXX": shlex.split(os.environ.get("CUDACXX", ""))}
    named["CUDA_HOME"] = [f"{home}/bin/nvcc"] if home else []
    for variable, command in named.items():
        if command:
            nvcc = shutil.which(command[0])
            fault = why_unfit(nvcc, torch_cuda) if nvcc else f"there is no {command[0]}"
            if nvcc and not fault:
                return [nvcc, *command[1:]]
            raise SystemExit(
                f"{variable} is set, but {fault}. Point it to a CUDA {torch_cuda} toolkit, or "
                "unset it to let the build find a compiler."
            )
    if nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        if not (fault := why_unfit(nvcc, torch_cuda)):
            return [nvcc]
        warn(fault)
    return [fetch_nvcc(torch_cuda, cache)]


def fetch_nvcc(torch_cuda: str, cache: Path) -> str:
    """The wheels go to a folder of our own, so that the user's environment stays as it is."""
    release = version_of(torch_cuda)
    cure = f"Install the CUDA Toolkit {torch_cuda} (conda has it as cuda-nvcc) and set CUDA_HOME"
    if release < OLDEST_WHEELS:
        raise SystemExit(
            f"There is no nvcc for CUDA {torch_cuda}, and PyPI has it only for CUDA 13 and later. "
            f"{cure}, or install a torch for CUDA 13, {OR_ELSE}."
        )
    toolkit = cache / "cuda-{}.{}".format(*release)
    if not toolkit.exists():
        wheels = "cuda-toolkit[nvcc,cccl,cudart]=={}.{}.*".format(*release)
        warn(f"getting {wheels} into {toolkit}")
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            if subprocess.run([*pip, "--target", folder, wheels]).returncode != 0:
                raise SystemExit(
                    f"There is no nvcc, and pip could not get {wheels}. {cure}, {OR_ELSE}."
                )
            fetched = Path(folder, f"nvidia/cu{release[0]}")
            # A wheel cannot hold the links by which nvcc and CMake find the runtime.
            for link, to in (("lib64", "lib"), ("lib/libcudart.so", f"libcudart.so.{release[0]}")):
                if not (fetched / link).exists():
                    (fetched / link).symlink_to(to)
            if not toolkit.exists():  # Another build may have been quicker.
                fetched.rename(toolkit)
    return str(toolkit / "bin/nvcc")


def host_compiler(nvcc: list[str]) -> dict[str, str]:
    """The environment that makes nvcc use CXX or CC, unless it has been told otherwise."""
    words = shlex.split(os.environ.get("CXX") or os.environ.get("CC") or "")
    programs = [word for word in words if not word.startswith("-") and shutil.which(word)]
    flags = " ".join([*nvcc, os.environ.get("CUDAFLAGS", "")])
    if not programs or "CUDAHOSTCXX" in os.environ or "-ccbin" in flags:
        return {}
    return {"CUDAHOSTCXX": programs[-1]}  # The first may be ccache.
