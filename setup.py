"""Builds the extension with CMake, for the torch that is installed."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from toolchain import compiler, warn  # noqa: E402
from toolchain.architectures import choose_architectures  # noqa: E402
from toolchain.installed_torch import find_torch  # noqa: E402

KERNELS = "liblowrank_kernels.so"


def fingerprint(nvcc: list[str], architectures: list[str]) -> str:
    """All that the kernels' library depends on, which torch is not part of."""
    settings = [os.environ.get(name) for name in ("CC", "CXX", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")]
    system = [platform.machine(), platform.libc_ver(), compiler.release_of(nvcc[0])[0], nvcc[1:]]
    digest = hashlib.sha256(json.dumps([architectures, settings, system]).encode())
    for path in [ROOT / "CMakeLists.txt", *sorted(ROOT.glob("csrc/lowrank/**/*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = find_torch()
        missing = "" if torch["cuda"] else "torch had no CUDA support"
        if os.environ.get("LOWRANK_NO_KERNELS", "0") not in ("", "0"):
            missing = "LOWRANK_NO_KERNELS was set"
        package = Path(self.get_ext_fullpath("lowrank._C")).resolve().parent
        package.mkdir(parents=True, exist_ok=True)
        (package / KERNELS).unlink(missing_ok=True)  # It may be from another folder's build.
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
        if missing:
            warn(f"building WITHOUT GPU kernels, because {missing}")
            self.cmake(folder, options, {})
        else:
            cache = self.cache()
            nvcc = compiler.find_nvcc(torch["cuda"], cache)
            architectures = choose_architectures(nvcc[0], torch)
            kept = cache / f"kernels-{fingerprint(nvcc, architectures)}.so"
            reuse = kept.exists() and not develop
            if reuse:
                warn(f"using the kernels in {kept}")
                shutil.copy(kept, package / KERNELS)
            options |= {
                "LOWRANK_KERNELS_ARE_BUILT": reuse,
                "CMAKE_CUDA_COMPILER": ";".join(nvcc),
                "CMAKE_CUDA_ARCHITECTURES": ";".join(architectures),
            }
            self.cmake(folder, options, compiler.host_compiler(nvcc))
            if not reuse and not develop:
                # It gets its name only once it is whole.
                os.replace(shutil.copy(package / KERNELS, f"{kept}.{os.getpid()}"), kept)
        facts = {"torch": torch["version"], "architectures": architectures, "missing": missing}
        (package / "_build.json").write_text(json.dumps(facts) + "\n")

    def cache(self) -> Path:
        """The user's, or this build's own if the home folder is read-only."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lowrank").expanduser()
        if not os.access(next(filter(Path.exists, [cache, *cache.parents])), os.W_OK):
            cache = Path(self.build_temp, "cache").resolve()
        cache.mkdir(parents=True, exist_ok=True)
        return cache

    def cmake(self, folder: Path, options: dict[str, Any], variables: dict[str, str]) -> None:
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, **variables, "PATH": path}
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
