"""Calls at the edges: of the kernels' limits, of a dtype's range, and of what cuBLAS takes."""

import lowrank
import pytest
import torch
from support import HALVES, assert_near, assert_within_bound, needs_gpu, plain_linear, randn, signs


@pytest.mark.parametrize(
    ("pairs", "rows"), [(32, 257), (33, 257), (41, 257), (64, 320), (300, 1500)]
)
def test_a_list_of_more_pairs_than_one_launch_takes(device, pairs, rows):
    factors = list(torch.ones(pairs, 8, 8, device=device, dtype=torch.bfloat16))
    x, index = factors[0].new_ones(rows, 8), torch.arange(rows, device=device) % pairs
    assert bool((lowrank.linear(x, factors, factors, index=index) == 64).all())


def test_too_many_pairs_are_refused(device):
    def call(pairs):
        A = torch.ones(1, 8, 8, device=device).expand(pairs, -1, -1)
        return lowrank.linear(A[0], A, A, index=torch.full((8,), pairs - 1, device=device))

    assert bool((call(2**27) == 64).all())
    for pairs in (2**27 + 1, 2**31):
        with pytest.raises(RuntimeError, match="at most 134217728 pairs"):
            call(pairs)


@needs_gpu
@pytest.mark.parametrize("size", [2**27, 2**27 + 8, 2**30])
def test_sizes_on_both_sides_of_the_kernels_limit(size):
    long = torch.ones(size, 1, device="cuda", dtype=torch.bfloat16)
    short = long[:8]
    assert bool((lowrank.matmul(long, short.T, short[:, 0]) == 8).all())
    assert lowrank.matmul(short, long.T, long[:, 0]).tolist() == [long.new_tensor(size).item()] * 8


@pytest.mark.parametrize("option", ["weight", "dropout"])
def test_rows_that_need_a_copy_beside_a_padded_rank(device, option):
    def ones(*shape):
        return torch.ones(shape, device=device, dtype=torch.bfloat16)

    options = {"weight": ones(8, 8)} if option == "weight" else {"dropout": 1e-9}
    y = lowrank.linear(ones(2, 1025, 8)[:, 1:], ones(8, 100), ones(100, 8), **options)
    assert bool((y == (808 if option == "weight" else 800)).all())


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("rows", [1, 2000])
def test_out_with_any_stride_in_a_dimension_of_one(device, dtype, rows):
    n = 8 if rows == 1 else 1
    x, A, B, bias = randn((rows, 64), (n, 400), (200, 128), (n,), device=device, dtype=dtype)
    A, B, out = A[:, ::2], B[:, ::2], x.new_ones(n, rows).T
    assert_within_bound(lowrank.linear(x, A, B, bias, out=out), plain_linear, x, A, B, bias)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_input_to_a_layer(device, layout):
    layer = lowrank.nn.LowRankLinear(8, 6, 2, device=device)
    parts = randn((2, 8), (3, 8), device=device)
    y = layer(torch.nested.nested_tensor(parts, layout=layout))
    assert_near(torch.cat(y.unbind()), layer(torch.cat(parts)), 1e-5)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("wide_factors", [False, True])
@pytest.mark.parametrize(("n", "k", "m"), [(64, 64, 1024), (256, 72, 256)])
def test_gradients_count_every_one_of_9731_rows(device, dtype, wide_factors, n, k, m):
    """Only the last three rows are not zero, and those are the ones that cuBLAS may leave out."""
    x, dy, A, B = signs((9731, m), (9731, n), (n, k), (k, m), device=device)
    dy[:-3] = 0
    factors = [own.to(torch.float32 if wide_factors else dtype).requires_grad_() for own in (A, B)]
    ours = torch.autograd.grad(lowrank.linear(x.to(dtype), *factors), factors, dy.to(dtype))
    for result, exact in zip(ours, (dy.T @ (x @ B.T), (dy @ A).T @ x), strict=True):
        assert_near(result, exact, 0.01)


@pytest.mark.parametrize("rank", [8, 72])
def test_dropout_does_not_take_x_past_float16s_range(device, rank):
    x = torch.full((40, 9), 60000.0, device=device, dtype=torch.float16, requires_grad=True)
    A, B = (torch.full(shape, 2.0**-8, device=device) for shape in ((8, rank), (rank, 9)))
    y = lowrank.linear(x, A.requires_grad_(), B.requires_grad_(), dropout=0.5)
    for values in (y, *torch.autograd.grad(y, (x, A, B), torch.ones_like(y))):
        assert bool(values.isfinite().all()) and bool(values.any())


@needs_gpu
def test_float16_under_allow_fp16_accumulation(monkeypatch):
    x, A, B = randn((3000, 256), (256, 128), (128, 256), device="cuda", dtype=torch.half, grad=True)

    def results():
        y = lowrank.linear(x, A, B, scale=1 / 64)
        return y, *torch.autograd.grad(y, (x, A, B), torch.full_like(y, 1 / 64))

    expected = results()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    for result, own in zip(results(), expected, strict=True):
        assert_near(result, own, 0.02)
