"""The build script's decisions."""

import subprocess

import pytest

from toolchain import architectures, compiler, installed_torch
from toolchain.architectures import choose_architectures, cmake_architectures


def test_architecture_lists():
    assert cmake_architectures("7.0;8.6 9.0a+PTX") == ["86-real", "90a"]
    assert cmake_architectures("Ampere+Tegra") == ["87-real"]
    assert cmake_architectures("Volta;Turing;Ampere") == ["75", "80-real", "86"]
    with pytest.raises(SystemExit, match=r"7\.5 or later, got '6\.1'.*LOWRANK_NO_KERNELS"):
        cmake_architectures("6.1")
    with pytest.raises(SystemExit, match="got 'sm_90'"):
        cmake_architectures("sm_90")


@pytest.fixture
def nvcc(monkeypatch, tmp_path):
    """A toolkit in tmp_path, of release 13.0, which knows architectures up to sm_90."""
    answers = {
        "--version": "release 13.0, V13.0.88",
        "--list-gpu-arch": "compute_75 compute_80 compute_90",
    }
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setattr(compiler, "ask", lambda _, question: answers[question])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    for name in ("TORCH_CUDA_ARCH_LIST", "LOWRANK_DEFAULT_ARCH_LIST", "CUDACXX", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    return answers


def test_a_named_toolkit_that_cannot_work_stops_the_build(nvcc, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert compiler.find_nvcc("13.0", tmp_path) == [f"{tmp_path}/bin/nvcc"]
    with pytest.raises(SystemExit, match=r"is CUDA 13\.0, but torch was built for CUDA 12\.8"):
        compiler.find_nvcc("12.8", tmp_path)
    nvcc["--version"] = "release 12.4"
    with pytest.raises(SystemExit, match=r"is CUDA 12\.4, but lowrank needs 12\.6"):
        compiler.find_nvcc("12.8", tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    with pytest.raises(SystemExit, match=r"CUDA_HOME is set, but there is no .*unset it"):
        compiler.find_nvcc("13.0", tmp_path)


def test_flags_and_the_host_compiler_reach_nvcc(nvcc, monkeypatch, tmp_path):
    for name in ("CXX", "CUDAHOSTCXX", "CUDAFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CC", "env cc -O1")
    assert compiler.host_compiler(["nvcc"]) == {"CUDAHOSTCXX": "cc"}
    monkeypatch.setenv("CUDACXX", "nvcc -ccbin g++-12")
    command = compiler.find_nvcc("13.0", tmp_path)
    assert command == [f"{tmp_path}/bin/nvcc", "-ccbin", "g++-12"]
    assert compiler.host_compiler(command) == {}


def test_an_unfit_nvcc_on_the_path_gives_way_to_the_wheels(nvcc, monkeypatch, tmp_path):
    nvcc["--version"] = "release 11.8"
    monkeypatch.setattr(subprocess, "run", lambda pip: subprocess.CompletedProcess(pip, 1))
    with pytest.raises(SystemExit, match=r"could not get cuda-toolkit.*13\.0.*set CUDA_HOME"):
        compiler.find_nvcc("13.0", tmp_path)
    with pytest.raises(SystemExit, match=r"only for CUDA 13 and later.*Toolkit 12\.8"):
        compiler.find_nvcc("12.8", tmp_path)
    (tmp_path / "cuda-13.0").mkdir()
    assert compiler.find_nvcc("13.0", tmp_path) == [f"{tmp_path}/cuda-13.0/bin/nvcc"]


def test_architectures_follow_the_gpus(nvcc, monkeypatch, capsys):
    def chosen(*gpus, error=""):
        return choose_architectures("nvcc", {"gpus": list(gpus), "gpu_error": error})

    default = ["75-real", "80-real", "90a-real", "90-virtual"]
    assert chosen("7.0", "7.5", "8.0") == ["75-real", "80"]
    assert chosen("12.0") == default[2:] and "does not know sm_120" in capsys.readouterr().err
    assert chosen(error="no driver") == default and "no driver" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    assert chosen("8.0") == ["80"]
    with pytest.raises(SystemExit, match="native needs a GPU"):
        chosen()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "10.0")
    with pytest.raises(SystemExit, match="sm_100, which nvcc does not know"):
        chosen()
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    nvcc["--list-gpu-arch"] += " compute_100 compute_120"
    assert chosen() == [*default, "100-real", "120-real"]
    assert chosen() == cmake_architectures(architectures.DEFAULT_ARCHITECTURES)


def test_an_old_torch_stops_the_build(monkeypatch):
    monkeypatch.setattr(installed_torch, "PROBE", """print('{"version": "2.10.0"}')""")
    with pytest.raises(SystemExit, match=r"needs torch 2\.11 or later, but torch 2\.10\.0"):
        installed_torch.find_torch()
