"""Which folder of csrc may include which."""

import re
from pathlib import Path

import torch
from support import ROOT

SOURCES = [
    path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu")
]
BELOW = {
    "core": set(),
    "runtime": {"core"},
    "device": {"core"},
    "kernels": {"core", "runtime", "device"},
    "dispatch": {"core", "runtime", "kernels"},
    "ops": {"core", "runtime", "kernels", "dispatch"},
    "python": {"ops"},
}


def place_of(path):
    """The layer, and for a kernel its family."""
    parts = Path(str(path).removeprefix("lowrank/")).parts
    return parts[: 2 if parts[0] == "kernels" else 1]


def test_includes_go_one_way():
    assert len(SOURCES) > 50
    for source in SOURCES:
        own = place_of(source.relative_to(ROOT / "csrc"))
        for header in re.findall(r'#include "(.+)"', source.read_text()):
            other = place_of(header)
            assert other == own or other[0] in BELOW[own[0]], f"{source} includes {header}"
            is_planned = (ROOT / "csrc" / header).with_name("family.h").exists()
            assert not is_planned or other == own or own == ("dispatch",), (
                f"{source} names a family"
            )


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
