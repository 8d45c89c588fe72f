"""The build script's decisions, and whole installs outside the checkout."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import ROOT

spec = importlib.util.spec_from_file_location("lowrank_setup", ROOT / "setup.py")
setup = importlib.util.module_from_spec(spec)
spec.loader.exec_module(setup)


def test_architecture_lists():
    assert setup.cmake_architectures(setup.DEFAULT_ARCHITECTURES) == [
        "75-real",
        "80-real",
        "90a-real",
        "90-virtual",
    ]
    assert setup.cmake_architectures("7.0;8.6 9.0a+PTX") == ["86-real", "90a"]
    assert setup.cmake_architectures("Turing") == ["75"]
    with pytest.raises(SystemExit, match=r"7\.5 or later, got '6\.1'"):
        setup.cmake_architectures("6.1")
    with pytest.raises(SystemExit, match="got 'sm_90'"):
        setup.cmake_architectures("sm_90")


@pytest.fixture
def nvcc(monkeypatch):
    """Release 13.0, which knows architectures up to sm_90."""
    answers = {
        "--version": "release 13.0, V13.0.88",
        "--list-gpu-arch": "compute_75 compute_80 compute_90",
    }
    monkeypatch.setattr(setup, "ask", lambda _, question: answers[question])
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return answers


def test_a_toolkit_that_cannot_work_stops_the_build(nvcc):
    setup.check_nvcc("nvcc", "13.0")
    with pytest.raises(SystemExit, match=r"is CUDA 13\.0, but torch was built for CUDA 12\.8"):
        setup.check_nvcc("nvcc", "12.8")
    nvcc["--version"] = "release 12.4"
    with pytest.raises(SystemExit, match=r"12\.6 or later, but nvcc is 12\.4"):
        setup.check_nvcc("nvcc", "12.8")


def test_architectures_follow_the_gpus(nvcc, monkeypatch, capsys):
    def chosen(*gpus, error=""):
        return setup.choose_architectures("nvcc", {"gpus": list(gpus), "gpu_error": error}, "7.5")

    assert chosen("8.0") == ["80-real"]
    assert (
        chosen("12.0") == ["90a-real", "90-virtual"]
        and "does not know sm_120" in capsys.readouterr().err
    )
    assert chosen(error="no driver") == ["75-real"] and "no driver" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    assert chosen("8.0") == ["80-real"]
    with pytest.raises(SystemExit, match="native needs a GPU"):
        chosen()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "10.0")
    with pytest.raises(SystemExit, match="sm_100, which nvcc does not know"):
        chosen()


def test_an_old_torch_stops_the_build(monkeypatch):
    monkeypatch.setattr(setup, "PROBE", """print('{"version": "2.10.0"}')""")
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or later, but torch 2\.10\.0"):
        setup.find_torch()


def run(*command, cwd, **changes):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "LOWRANK_BUILD_DIR")
    }
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | changes,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


@pytest.mark.installs
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_install_without_nvcc(tmp_path, source):
    """A new environment borrows this one's packages, and plain pip installs the last commit."""
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    options = {"cwd": tmp_path, "CUDA_HOME": str(tmp_path)}
    target = f"git+{ROOT.as_uri()}"
    if source != "git":
        succeed("git", "clone", ROOT, "clone", **options)
        succeed(
            sys.executable,
            "-m",
            "build",
            "--no-isolation",
            f"--{source}",
            "-o",
            "dist",
            "clone",
            **options,
        )
        (target,) = (tmp_path / "dist").iterdir()
    log = succeed(python, "-m", "pip", "install", "-v", target, **options)
    assert source == "wheel" or "building WITHOUT GPU kernels" in log
    assert "Successfully installed torch-lowrank-" in log and "Uninstalling" not in log
    assert "kernels: none, because" in succeed(python, "-m", "lowrank", "info", **options)
    assert "speed-up" in succeed(python, "-m", "lowrank", "bench", **options)
    assert (
        len(
            [
                *tmp_path.glob("env/lib/*/site-packages/lowrank/py.typed"),
                *tmp_path.glob("env/lib/*/site-packages/lowrank/_C.pyi"),
            ]
        )
        == 2
    )


@pytest.mark.installs
def test_without_torch_it_stops_and_prints_the_command(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    result = run(
        tmp_path / "env/bin/pip", "install", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path
    )
    assert result.returncode != 0 and "pip install --no-build-isolation" in result.stdout
