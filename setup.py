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
OLDEST_TORCH = (2, 11)
OLDEST_NVCC = (12, 6)
PROBE = """
import json, torch
facts = {"root": torch.__path__[0], "version": torch.__version__, "cuda": torch.version.cuda,
         "abi": int(torch.compiled_with_cxx11_abi()), "gpus": [], "gpu_error": ""}
try:
    gpus = range(torch.cuda.device_count())
    facts["gpus"] = sorted({"%d.%d" % torch.cuda.get_device_capability(i) for i in gpus})
except Exception as error:
    facts["gpu_error"] = str(error)
print(json.dumps(facts))
"""
NO_TORCH = """lowrank is built for the torch that you use, and this build cannot see one. Run:
    pip install torch "setuptools>=77" cmake ninja
    pip install --no-build-isolation <the same path or URL>"""


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def warn(message: str) -> None:
    print(f"lowrank: {message}", file=sys.stderr)


def find_torch() -> dict[str, Any]:
    """pip isolates a build through the environment, so -E finds the user's own packages."""
    failure = NO_TORCH
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            torch: dict[str, Any] = json.loads(probe.stdout.splitlines()[-1])
            if version_of(torch["version"]) >= OLDEST_TORCH:
                return torch
            failure = (
                "lowrank needs torch {0}.{1} or later, but torch {2} is installed. "
                'Run: pip install "torch>={0}.{1}"'.format(*OLDEST_TORCH, torch["version"])
            )
        elif "No module named 'torch'" not in probe.stderr:
            failure = (
                f"torch is installed, but `import torch` fails. Mend that first:\n{probe.stderr}"
            )
    raise SystemExit(failure)


def find_nvcc() -> str | None:
    """CUDACXX or CUDA_HOME, if set, is the only place to look."""
    if compiler := os.environ.get("CUDACXX"):
        return shutil.which(compiler)
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def ask(nvcc: str, question: str) -> str:
    return subprocess.run([nvcc, question], capture_output=True, text=True, check=True).stdout


def check_nvcc(nvcc: str, torch_cuda: str) -> None:
    """Torch's headers do not compile with a newer major version, which needs a newer driver."""
    release = version_of(ask(nvcc, "--version").partition("release")[2])
    found = "{}.{}".format(*release)
    if release < OLDEST_NVCC:
        raise SystemExit(
            "lowrank needs the CUDA Toolkit {}.{} or later, ".format(*OLDEST_NVCC)
            + f"but {nvcc} is {found}. Set CUDA_HOME to a newer one."
        )
    if release[0] > version_of(torch_cuda)[0]:
        raise SystemExit(
            f"{nvcc} is CUDA {found}, but torch was built for CUDA {torch_cuda}. Set CUDA_HOME to "
            f"a CUDA {version_of(torch_cuda)[0]} toolkit, or install a torch for CUDA {release[0]}."
        )


def choose_architectures(nvcc: str, torch: dict[str, Any], default: str) -> list[str]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the machine's GPUs, or else the default."""
    known = sorted(set(map(int, re.findall(r"\d+", ask(nvcc, "--list-gpu-arch")))))

    def nearest(gpu: str) -> str:
        """A GPU that is newer than nvcc gets PTX, which its driver compiles."""
        number = int(gpu.replace(".", ""))
        older = [own for own in known if own < number]
        if number in known or not older:
            return gpu
        warn(f"{nvcc} does not know sm_{number}, so that GPU gets the PTX of sm_{older[-1]}")
        return "{}.{}+PTX".format(*divmod(older[-1], 10))

    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if "native" in listed and not torch["gpus"]:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST=native needs a GPU, but torch finds none. {torch['gpu_error']}\n"
            "Name the architectures instead, as in TORCH_CUDA_ARCH_LIST=9.0"
        )
    if torch["gpu_error"] and not listed:
        warn(f"building for {default}, since torch cannot query the GPUs: {torch['gpu_error']}")
    if not listed or "native" in listed:
        listed = (listed or "native").replace("native", " ".join(map(nearest, torch["gpus"])))
    targets = list(dict.fromkeys(cmake_architectures(listed or default)))
    for target in targets:
        if version_of(target)[0] not in known:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST asks for sm_{version_of(target)[0]}, which {nvcc} does not "
                "know. Set CUDA_HOME to a newer toolkit, or name an older architecture with +PTX."
            )
    return targets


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
        if (major, minor, variant) == ("9", "0", ""):
            # It runs on the same GPUs and has wgmma, but newer ones cannot compile its PTX.
            targets += ["90a-real", "90-virtual"] if ptx else ["90a-real"]
        elif (int(major), int(minor)) >= (7, 5):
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
        # The Makefile names a folder of its own, where it can build the tests too.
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
        if missing or nvcc is None:
            warn(f"building WITHOUT GPU kernels, because {missing}")
        else:
            check_nvcc(nvcc, torch["cuda"])
            default = os.environ.get("LOWRANK_DEFAULT_ARCH_LIST") or DEFAULT_ARCHITECTURES
            architectures = choose_architectures(nvcc, torch, default)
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
