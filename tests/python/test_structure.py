"""Which folder of csrc may include which."""

import functools
import re
from pathlib import Path

import lowrank
import pytest
import torch
from lowrank._extension import BUILD
from support import ROOT, run_python

SOURCES = [
    path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
]
BELOW = {
    "core": set(),
    "api.h": {"core"},
    "runtime": {"core", "api.h"},
    "arch": {"core"},
    "blocks": {"core", "arch"},
    "kernels": {"core", "api.h", "runtime", "arch", "blocks"},
    "dispatch": {"core", "api.h", "runtime", "blocks", "kernels"},
    "ops": {"api.h"},
    "python": {"ops"},
}


def place_of(path):
    """The layer, and for a kernel its family."""
    parts = Path(str(path).removeprefix("lowrank/")).parts
    return parts[: 2 if parts[0] == "kernels" else 1]


def includes_of(source):
    return re.findall(r'#include "(.+)"', source.read_text())


def test_includes_go_one_way():
    assert len(SOURCES) > 50
    for source in SOURCES:
        own = place_of(source.relative_to(ROOT / "csrc"))
        for header in includes_of(source):
            other = place_of(header)
            assert other == own or other[0] in BELOW[own[0]], f"{source} includes {header}"


def test_every_block_serves_several_families():
    def reached(source):
        return {source}.union(*(reached(ROOT / "csrc" / own) for own in includes_of(source)))

    reached = functools.cache(reached)
    families = [folder for folder in (ROOT / "csrc/lowrank/kernels").iterdir()]
    used = [
        set().union(*(reached(own) for own in SOURCES if folder in own.parents))
        for folder in families
    ]
    for block in (ROOT / "csrc/lowrank/blocks").glob("*h"):
        assert sum(block in own for own in used) > 1, block


@pytest.mark.skipif(not BUILD["architectures"], reason="this build has no kernels")
def test_the_kernels_library_loads_without_torch():
    library = Path(lowrank.__path__[0], "liblowrank_kernels.so")
    script = f"import ctypes; ctypes.CDLL('{library}'); print(open('/proc/self/maps').read())"
    loaded = run_python("-c", script).stdout
    assert "liblowrank_kernels" in loaded and not re.search("libtorch|libc10", loaded)


def test_only_the_ops_see_torch_and_only_the_module_sees_python():
    for source in SOURCES:
        layer = place_of(source.relative_to(ROOT / "csrc"))[0]
        headers = " ".join(re.findall(r"#include <(.+)>", source.read_text()))
        assert layer in ("ops", "python") or not re.search("ATen|c10|torch", headers), source
        assert layer == "python" or not re.search("Python|pybind|python_", headers), source


def test_no_header_shadows_one_of_torchs():
    include = Path(torch.__path__[0], "include")
    for source in SOURCES:
        name = source.relative_to(ROOT / "csrc")
        assert (
            not (include / name).exists()
            and not (include / "torch/csrc/api/include" / name).exists()
        )
