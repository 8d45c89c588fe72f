"""Finds the torch that the user has, which an isolated build cannot import."""

import json
import subprocess
import sys
from typing import Any

from toolchain import version_of

OLDEST_TORCH = (2, 11)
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
