"""Calls that are unusual but valid, and state that one call might leave for the next."""

import lowrank
import numpy
import pytest
import torch
from support import HALVES, needs_gpu, ones, randn, run_script, stale_nan
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [1, 40, 400])
def test_a_hole_gives_zeros_whatever_memory_held(device, dtype, rows):
    x, up, down = (torch.ones(s, device=device, dtype=dtype) for s in [(rows, 8), (2, 4), (2, 8)])
    index = torch.zeros(rows, dtype=torch.int64, device=device)
    stale_nan(device)
    assert not lowrank.linear(x, [None, up.T], [None, down], index=index).any()


@pytest.mark.parametrize("compiled", [False, True])
def test_x_may_change_in_place_when_the_factors_are_frozen(device, compiled):
    def step(x):
        h = x * 1
        h += lowrank.linear(h, A, A.T)
        return h

    A, x = torch.ones(4, 2, device=device), torch.ones(3, 4, device=device, requires_grad=True)
    (torch.compile(step, backend="aot_eager") if compiled else step)(x).sum().backward()
    assert x.grad.unique().tolist() == [9]


@pytest.mark.parametrize("rows", [64, 4096])
@pytest.mark.parametrize("k", [1, 128])
def test_float16_keeps_its_range_at_any_number_of_rows(device, rows, k):
    def full(value, *shape):
        return torch.full(shape, value, device=device, dtype=torch.float16)

    x, B = full(2.0**-10, rows, 1024), full(2.0**-10, k, 1024)
    assert lowrank.linear(x, full(2.0**14 / k, 8, k), B, scale=2.0**-17).unique().tolist() == [
        2.0**-13
    ]
    y = lowrank.linear(
        full(1, rows, 1024), full(96 / k, 8, k), full(1, k, 1024), add=full(-65504, rows, 8)
    )
    assert y.unique().tolist() == [32800]
    factors = full(96 / k, 8, k), full(1, k, 1024)
    y = lowrank.linear(full(1, rows, 1024), *factors, full(-65504, 8))
    assert y.unique().tolist() == [32800]


def test_a_0_d_index_and_an_empty_x(device):
    A, B, v = ones(device)
    assert (
        lowrank.linear(v, A[None], B[None], index=torch.tensor(0, device=device)).tolist()
        == [16] * 4
    )
    x, index = v.new_ones(3, 5, 4)[:, :2, :0], torch.zeros(3, dtype=torch.int64, device=device)
    out = v.new_full((3, 2, 4), torch.nan)
    assert not lowrank.linear(x, A[None], B[None, :, :0], index=index, out=out).any()


def test_integers_stay_exact():
    big = 2**53 + 1
    A, B, v = torch.tensor([[big]]), torch.tensor([[1]]), torch.tensor([1])
    assert lowrank.linear(v, A, B, scale=2).tolist() == [2 * big]
    assert lowrank.matmul(A, B, v, diagonal=1).tolist() == [big + 1]
    with pytest.raises(RuntimeError, match=r"scale to be an integer.*but it is 0\.5"):
        lowrank.linear(v, A, B, scale=0.5)


def test_numpy_numbers():
    layer = lowrank.nn.LowRankLinear.from_linear(torch.nn.Linear(4, 4), numpy.int64(2))
    assert layer.rank == 2
    A, B, v = ones("cpu")
    assert lowrank.linear(v, A, B, scale=numpy.float32(2)).tolist() == [32] * 4


def test_unused_adapters_cost_nothing_on_the_cpu():
    def ops_for(pairs):
        with torch.profiler.profile() as profile:
            lowrank.linear(*randn((4, 8), (pairs, 4, 2), (pairs, 2, 8)), index=torch.arange(4))
        return len(profile.events())

    assert ops_for(5000) == ops_for(8)


def test_a_dispatch_mode_sees_a_call_with_out(device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    seen, operands, out = [], ones(device), torch.empty(4, device=device)
    with Record():
        lowrank.matmul(*operands, out=out)
    assert "lowrank::product" in seen and out.tolist() == [16] * 4


@needs_gpu
def test_scales_on_the_cpu_do_not_synchronize():
    A, B, x = randn((2, 4, 2), (2, 2, 8), (2, 8), device="cuda")
    index = torch.arange(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = lowrank.linear(x, A, B, index=index, scale=[torch.tensor(2.0), 1.0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(y, lowrank.linear(x, A, B, index=index, scale=[2.0, 1.0]))


@needs_gpu
def test_a_first_call_in_a_green_context_changes_no_later_plan(tmp_path):
    script = """
        import torch, lowrank
        operands = [torch.ones(s, device="cuda") for s in [(4096, 16), (16, 4096), (4096,)]]
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
        green.set_context()
        assert lowrank.matmul(*operands)[0].item() == 65536
        green.pop_context()
        print(lowrank.explain(*operands), end="")
    """
    operands = randn((4096, 16), (16, 4096), (4096,), device="cuda")
    assert run_script(script, tmp_path, timeout=200).stdout == lowrank.explain(*operands)
