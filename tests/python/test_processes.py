"""Import, workers, distributed ranks and the command line, each in a process of its own."""

import json
import shutil
from pathlib import Path

import lowrank
import pytest
import torch
from lowrank.__main__ import main
from support import needs_gpu, run_python, run_script


def test_import_is_light_and_workers_get_functions_and_modules(tmp_path, device):
    script = f"""
        import copy, multiprocessing, sys
        import torch
        before = set(sys.modules)
        import lowrank

        def work(function, layer):
            A, B, v = (torch.ones(s, device="{device}") for s in [(4, 2), (2, 8), (8,)])
            return function(A, B, v)[0].item(), copy.deepcopy(layer).to("{device}")(v)[0].item()

        if __name__ == "__main__":
            assert not torch.cuda.is_initialized()
            extra = [name for name in set(sys.modules) - before if not name.startswith("lowrank")]
            assert not extra, extra
            layer = lowrank.nn.LowRankLinear.from_factors(torch.ones(4, 2), torch.ones(2, 8))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.apply(work, (lowrank.multiply_low_rank_matrix, layer)))
    """
    assert run_script(script, tmp_path).stdout.split() == ["16.0"] * 4


def test_two_gloo_ranks(tmp_path):
    result = run_python(
        Path(__file__).with_name("two_ranks.py"), tmp_path / "store", GLOO_SOCKET_IFNAME="lo"
    )
    assert result.stdout.count("rank done") == 2


def test_schedule_from_the_environment():
    script = "import lowrank; print(lowrank.get_schedule())"
    assert run_python("-c", script, LOWRANK_SCHEDULE="chained").stdout.strip() == "chained"
    refused = run_python("-c", script, check=False, LOWRANK_SCHEDULE="quick")
    assert "but got 'quick' from LOWRANK_SCHEDULE" in refused.stderr


def test_another_torch_version_is_refused_with_the_cure(tmp_path):
    copy = Path(shutil.copytree(lowrank.__path__[0], tmp_path / "lowrank"))
    facts = json.loads((copy / "_build.json").read_text())
    (copy / "_build.json").write_text(json.dumps(facts | {"torch": "2.3.1"}))
    message = run_script("import lowrank", tmp_path, check=False).stderr
    assert f"built for torch 2.3.1, but torch {torch.__version__} is installed" in message
    assert "pip install --force-reinstall" in message


def test_an_extension_for_another_python_is_named(tmp_path):
    (extension,) = Path(shutil.copytree(lowrank.__path__[0], tmp_path / "lowrank")).glob("_C.*.so")
    extension.rename(extension.with_name("_C.cpython-39-x86_64-linux-gnu.so"))
    message = run_script("import lowrank", tmp_path, check=False).stderr
    assert "built for another Python" in message and "there is _C.cpython-39" in message


@needs_gpu
def test_a_build_without_code_for_the_gpu_says_what_to_build():
    facts = json.loads(Path(lowrank.__path__[0], "_build.json").read_text())
    if not all(name.endswith("-real") for name in facts["architectures"]):
        pytest.skip("this build has PTX, which the driver would compile")
    # The variable hides all machine code, so only calls that launch nothing else can be made.
    script = "import torch, lowrank; A = torch.empty(4, 4, device='cuda'); lowrank.matmul(A, A, A)"
    message = run_python("-c", script, check=False, CUDA_FORCE_PTX_JIT="1").stderr
    major, minor = torch.cuda.get_device_capability()
    assert "has no code for the" in message and f"TORCH_CUDA_ARCH_LIST={major}.{minor}" in message


def test_command_line(capsys, device):
    main(["info"])
    assert f"torch: {torch.__version__}" in capsys.readouterr().out
    main(["bench", "-n", "64", "-m", "48", "-k", "8", "--device", device])
    output = capsys.readouterr().out
    assert ("the CPU" in output) == (device == "cpu")
    assert "A (64, 8), B (8, 48), v (48,), float32" in output and "speed-up: " in output
