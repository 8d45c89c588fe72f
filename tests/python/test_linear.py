"""linear's values, with and without an index."""

import lowrank
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, HALVES, assert_within_bound, embedded, needs_gpu, plain_linear, randn

TYPE_PAIRS = [(dtype, dtype) for dtype in DTYPES] + [(torch.float32, half) for half in HALVES]
each_type_pair = pytest.mark.parametrize(("factor_dtype", "dtype"), TYPE_PAIRS, ids=str)


def check(x, A, B, **terms):
    """Both ways: into a new tensor, and in place."""
    result = lowrank.linear(x, A, B, **terms)
    assert result.dtype == x.dtype and result.is_contiguous()
    assert_within_bound(result, plain_linear, x, A, B, **terms)
    out = embedded(terms.get("add", result * torch.nan), offset=1, padding=3)
    in_place = terms | {"add": out} if "add" in terms else terms
    assert lowrank.linear(x, A, B, **in_place, out=out) is out
    assert_within_bound(out, plain_linear, x, A, B, **terms)


@each_type_pair
@pytest.mark.parametrize("leading", [(), (1,), (2,), (16,), (3, 5), (2, 3, 4), (700,)], ids=str)
def test_scale_bias_and_add(device, leading, factor_dtype, dtype):
    for n, k, m in ((72, 16, 136), (131, 9, 67)):
        A, B = randn((n, k), (k, m), device=device, dtype=factor_dtype)
        x, bias, add = randn((*leading, m), (n,), (*leading, n), device=device, dtype=dtype)
        check(x, A, B)
        check(x, A, B, bias=bias, scale=-0.3, add=add)
        check(x, A, B, bias=bias.to(factor_dtype), scale=torch.tensor(1.5, device=device))
        if len(leading) > 1:
            check(x.transpose(0, 1), A, B, add=add.transpose(0, 1))


def test_scale_may_be_any_scalar(device):
    x, A, B = (torch.ones(shape, device=device) for shape in [(8,), (4, 2), (2, 8)])
    for scale in (
        2,
        2.0,
        torch.tensor(2),
        torch.tensor(2.0, dtype=torch.float64),
        x.new_tensor(2).half(),
    ):
        y = lowrank.linear(x, A, B, scale=scale)
        assert (y.tolist(), y.dtype) == ([32] * 4, torch.float32)


@given(
    rows=st.sampled_from([(1,), (7,), (32,), (300,), (5, 9), (3, 200)]),
    by_sequence=st.booleans(),
    types=st.sampled_from(TYPE_PAIRS),
    ranks=st.lists(st.sampled_from([None, 0, 1, 8, 16, 16, 21, 64]), min_size=1, max_size=40),
    stack=st.booleans(),
    sizes=st.sampled_from([(64, 128), (33, 65), (1024, 512)]),
    column_major=st.sampled_from([False, False, True, "mixed"]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    tensor_scale=st.booleans(),
)
def test_indexed(
    device, rows, by_sequence, types, ranks, stack, sizes, column_major, index_dtype, tensor_scale
):
    torch.manual_seed(len(ranks))
    (n, m), (factor_dtype, dtype), pairs = sizes, types, len(ranks)
    ranks = [ranks[0] or 8, *ranks[1:]]

    def factor(i, *shape):
        values = torch.randn(shape, device=device, dtype=factor_dtype)
        return embedded(values, column_major=column_major is True or (column_major and i % 2 == 1))

    if stack:
        A, B = factor(0, pairs, n, ranks[0]), factor(1, pairs, ranks[0], m)
    else:
        A = [None if k is None else factor(i, n, k) for i, k in enumerate(ranks)]
        B = [None if k is None else factor(i, k, m) for i, k in enumerate(ranks)]
    x, add, bias = randn((*rows, m), (*rows, n), (n,), device=device, dtype=dtype)
    index = torch.randint(
        -1, pairs, rows[:1] if by_sequence else rows, device=device, dtype=index_dtype
    )
    scale = torch.rand(pairs, device=device) + 0.5
    check(x, A, B, index=index)
    check(x, A, B, index=index, add=add, bias=bias, scale=scale if tensor_scale else scale.tolist())


def graded_ones(device, pairs=2):
    A = torch.arange(1.0, pairs + 1, device=device).view(pairs, 1, 1).repeat(1, 4, 2)
    return A, A.new_ones(pairs, 2, 8)


@pytest.mark.parametrize("form", [lambda stack: stack, list], ids=["stack", "list"])
def test_index_rules(device, form):
    A, B = graded_ones(device, 3)
    A[2], B[2] = torch.nan, torch.nan
    x, add = A.new_ones(3, 8), A.new_ones(3, 4)

    def rows(index, **terms):
        index = torch.tensor(index, device=device)
        return lowrank.linear(x, form(A), form(B), index=index, **terms)[:, 0].tolist()

    assert rows([0, -1, 1], add=add) == [17, 1, 33]
    assert rows([0, -1, 1], out=add * torch.nan) == [16, 0, 32]
    assert rows([-1, -1, -1], out=add * torch.nan, scale=torch.inf) == [0, 0, 0]
    assert rows(1) == [32, 32, 32]
    for bad in (3, -2, 2**32, -(2**32) - 1):
        if device == "cpu":
            with pytest.raises(
                IndexError, match=rf"index to be -1 or in \[0, 3\), but it holds {bad}"
            ):
                rows([0, bad, 1], out=add)
            assert bool((add == 1).all())
        else:
            assert str(rows([0, bad, 1])) == "[16.0, nan, 32.0]"


def test_uneven_groups(device, schedule):
    A, B = graded_ones(device)
    index = torch.ones(65, dtype=torch.int64, device=device)
    index[40] = 0
    assert torch.equal(
        lowrank.linear(A.new_ones(65, 8), A, B, index=index)[:, 3], 16.0 * (index + 1)
    )


def test_list_of_holes_and_tensor_scales(device):
    A, B = graded_ones(device)
    x, index = A.new_ones(2, 8), torch.tensor([0, 1], device=device)
    assert (
        lowrank.linear(x, [None] * 2, [None] * 2, A.new_ones(4), index=index).tolist()
        == [[1] * 4] * 2
    )
    y = lowrank.linear(x, list(A), list(B), scale=[torch.tensor(2.0), 0.25], index=index)
    assert y[:, 0].tolist() == [32, 8]


@pytest.mark.parametrize("empty", range(4))
def test_indexed_empty(device, empty):
    n, k, m, rows = (0 if i == empty else size for i, size in enumerate((4, 2, 8, 3)))
    A, B, x, bias = randn((2, n, k), (2, k, m), (rows, m), (n,), device=device, grad=True)
    y = lowrank.linear(x, A, B, bias, index=torch.ones(rows, dtype=torch.int64, device=device))
    assert torch.equal(y, bias.expand(rows, n))
    y.sum().backward()
    assert torch.equal(A.grad, torch.zeros_like(A))


@needs_gpu
@pytest.mark.parametrize("index", [None, [0, 1, 0, -1]])
def test_a_lora_update_runs_only_our_kernels_and_copies_no_factor(index):
    stack = () if index is None else (2,)
    A, B = randn((*stack, 2048, 16), (*stack, 16, 2048), device="cuda")
    x, y = randn((4, 2048), (4, 2048), device="cuda", dtype=torch.bfloat16)
    index = index and torch.tensor(index, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile() as profile:
        lowrank.linear(x, A, B, scale=2.0, add=y, index=index, out=y)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert 1 <= len(launches) <= 2 and all("lowrank" in name for name in launches)
    assert torch.cuda.max_memory_allocated() - before <= 128 * 4 * 16 * 4
