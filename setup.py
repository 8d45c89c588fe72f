"""Builds the extension with CMake, for the torch that is installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
NAMED_ARCHITECTURES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
PROBE = """
import json, torch
gpus = {"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
print(json.dumps({"root": torch.__path__[0], "version": torch.__version__, "gpus": sorted(gpus),
                  "cuda": torch.version.cuda, "abi": int(torch.compiled_with_cxx11_abi())}))
"""
NO_TORCH = """lowrank is built for the torch that you use, and this build cannot see one. Run:
    pip install torch "setuptools>=77" cmake ninja
    pip install --no-build-isolation <the same path or URL>"""


def find_torch() -> dict[str, Any]:
    """pip isolates a build through the environment, so -E finds the user's own packages."""
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            return json.loads(probe.stdout.splitlines()[-1])
    raise SystemExit(NO_TORCH)


def find_nvcc() -> str | None:
    """CUDACXX or CUDA_HOME, if set, is the only place to look."""
    if compiler := os.environ.get("CUDACXX"):
        return shutil.which(compiler)
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def cmake_architectures(listed: str) -> list[str]:
    """Translates TORCH_CUDA_ARCH_LIST, without the architectures that are too old."""
    for name, numbers in NAMED_ARCHITECTURES.items():
        listed = listed.replace(name, numbers)
    targets = []
    for entry in listed.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: expected entries like 9.0+PTX, got {entry!r}")
        major, minor, variant, ptx = match.groups()
        if (int(major), int(minor)) >= (7, 5):
            targets.append(f"{major}{minor}{variant}{'' if ptx else '-real'}")
    if not targets:
        raise SystemExit(f"lowrank's kernels need compute capability 7.5 or later, got {listed!r}")
    return targets


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = find_torch()
        nvcc = find_nvcc()
        missing = (
            "torch has no CUDA support"
            if not torch["cuda"]
            else ""
            if nvcc
            else "no nvcc was found"
        )
        package = Path(self.get_ext_fullpath("lowrank._C")).resolve().parent
        # The Makefile names a folder of its own, and builds the tests there too.
        develop = os.environ.get("LOWRANK_BUILD_DIR")
        folder = Path(develop or f"{self.build_temp}-{torch['version']}").resolve()
        options = {
            "Python_EXECUTABLE": sys.executable,
            "LOWRANK_TORCH_ROOT": torch["root"],
            "LOWRANK_TORCH_CXX11_ABI": torch["abi"],
            "LOWRANK_MODULE_DIR": package,
            "LOWRANK_CUDA": not missing,
            "LOWRANK_DEVELOP": bool(develop),
        }
        architectures = []
        if missing:
            print(f"lowrank: building WITHOUT GPU kernels, because {missing}", file=sys.stderr)
        else:
            listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or " ".join(torch["gpus"])
            architectures = cmake_architectures(listed or DEFAULT_ARCHITECTURES)
            options |= {
                "CMAKE_CUDA_COMPILER": nvcc,
                "CMAKE_CUDA_ARCHITECTURES": ";".join(architectures),
            }
        self.cmake(folder, options)
        facts = {"torch": torch["version"], "architectures": architectures, "missing": missing}
        (package / "_build.json").write_text(json.dumps(facts) + "\n")

    def cmake(self, folder: Path, options: dict[str, Any]) -> None:
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, "PATH": path}
        command = ["cmake", "-S", str(ROOT), "-B", str(folder)]
        # pip's temporary ninja is in another place at each build.
        if ninja := shutil.which("ninja", path=path):
            command += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        command += [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(command, check=True, env=environment)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        subprocess.run(["cmake", "--build", str(folder), "-j", jobs], check=True, env=environment)


if __name__ == "__main__":
    setup(ext_modules=[Extension("lowrank._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
