"""linear with a weight, packed_linear, and both sides of each threshold between kernel families."""

import lowrank
import pytest
import torch
import torch.nn.functional as F
from support import (
    HALVES,
    assert_within_bound,
    eager_or_replayed,
    kernel_of,
    needs_gpu,
    needs_hopper,
    plain_linear,
    plain_packed,
    randn,
    signs,
)
from torch.autograd import gradcheck, gradgradcheck


def test_every_row_gets_the_weight(device):
    x, W, A, B = (torch.ones(s, device=device) for s in [(3, 8), (4, 8), (2, 4, 2), (2, 2, 8)])
    index = torch.tensor([0, -1, 1], device=device)
    y = lowrank.linear(x, A, B, x.new_ones(4), weight=W, index=index, scale=[1.0, 2.0])
    assert y[:, 0].tolist() == [25, 9, 41]
    assert lowrank.linear(x, [None], [None], weight=W, index=index * 0).unique().tolist() == [8]
    lowrank.linear(x, A[0], B[0], weight=W, add=y, out=y)
    assert y[:, 0].tolist() == [49, 33, 65]


def test_slices_of_different_widths_and_ranks(device):
    x = torch.ones(2, 8, device=device)
    A = [x.new_ones(3, 2), x.new_ones(1, 0), x.new_ones(2, 1)]
    B = [x.new_ones(2, 8), x.new_ones(0, 8), x.new_ones(1, 8)]
    assert lowrank.packed_linear(x, A, B)[0].tolist() == [16, 16, 16, 0, 8, 8]
    y = lowrank.packed_linear(
        x, A, B, torch.arange(6.0, device=device), weight=x.new_ones(6, 8), scale=0.5
    )
    assert y[1].tolist() == [16, 17, 18, 11, 16, 17]


def test_first_and_second_derivatives(device):
    index = torch.tensor([1, -1, 0], device=device)

    def layers(x, W, A, B, bias):
        slices = [A[:, :2], A[:, 2:]], [B, 2 * B]
        return (
            lowrank.linear(x, A[0], B[0], bias, weight=W, scale=0.5),
            lowrank.linear(x, A, B, weight=W, index=index),
            lowrank.packed_linear(x, *slices, bias, weight=W, index=index),
        )

    inputs = randn(
        (3, 6), (5, 6), (2, 5, 2), (2, 2, 6), (5,), device=device, dtype=torch.float64, grad=True
    )
    assert gradcheck(layers, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(layers, inputs, fast_mode=True)


def test_compiled_and_under_autocast(device):
    def layers(x, W, A, B):
        with torch.autocast(device, dtype=torch.bfloat16):
            return lowrank.linear(x, A, B, weight=W) + lowrank.packed_linear(
                x, [A[:8], A[8:]], [B, B], weight=W
            )

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 70):
        inputs = [
            own.requires_grad_()
            for own in signs((rows, 16), (24, 16), (24, 8), (8, 16), device=device)
        ]
        results = [function(*inputs) for function in (compiled, layers)]
        assert results[0].dtype == torch.bfloat16 and torch.equal(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), inputs) for y in results), rtol=0.02, atol=0.5
        )


@needs_hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("wide_factors", [False, True])
@pytest.mark.parametrize("pairs", [0, 5])
def test_each_side_of_the_layer_familys_limits(dtype, wide_factors, pairs):
    stack = (pairs,) if pairs else ()
    for rows, k in [
        *((rows, 16) for rows in (1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129)),
        (8, 64),
        (40, 64),
        (8, 257),
        (40, 7),
    ]:
        for n, m in ((1000, 2056), (9000, 1024)):
            x, W, bias, add = randn((rows, m), (n, m), (n,), (rows, n), device="cuda", dtype=dtype)
            A, B = randn(
                (*stack, n, k),
                (*stack, k, m),
                device="cuda",
                dtype=torch.float32 if wide_factors else dtype,
            )
            terms = {"weight": W, "bias": bias, "add": add, "scale": 0.25}
            if pairs:
                terms["index"] = torch.randint(-1, pairs, (rows,), device="cuda")
            # A second tile of rows needs SMs that the first leaves idle.
            expected = "layer" if rows <= (128 if n == 1000 else 64) and k <= 64 else "aten"
            assert kernel_of(lowrank.explain_linear(x, A, B, **terms)) == expected
            assert_within_bound(lowrank.linear(x, A, B, **terms), plain_linear, x, A, B, **terms)


@needs_hopper
@pytest.mark.parametrize(
    ("k", "pairs", "kernels"),
    [
        (16, 0, {16: "gemv", 64: "few-rows", 257: "thin", 5000: "thin"}),
        (32, 0, {16: "gemv", 257: "wide", 1024: "wide", 1025: "thin"}),
        (64, 0, {16: "gemv", 257: "wide", 1025: "aten"}),
        (64, 3, {16: "gemv", 257: "thin", 2048: "thin"}),
        (17, 0, {16: "gemv", 257: "wide", 5000: "thin"}),
        (65, 0, {3: "gemv", 16: "wide", 1024: "wide", 1025: "aten"}),
        (1024, 0, {3: "gemv", 32: "wide", 64: "wide", 512: "aten"}),
        (1638, 0, {3: "gemv", 16: "wide", 128: "wide", 129: "wide", 1025: "aten"}),
        (16, 16, {256: "few-rows", 257: "thin", 4096: "thin", 4097: "thin"}),
        (17, 16, {1024: "thin", 1025: "thin"}),
        (16, 511, {4096: "thin, or on an H200 many-rows"}),
        (16, 512, {4096: "many-rows", 4097: "many-rows"}),
        (200, 4, {64: "gemv", 300: "many-rows", 3000: "many-rows"}),
    ],
    ids=str,
)
def test_each_side_of_the_limits_in_rows(k, pairs, kernels):
    stack = (pairs,) if pairs else ()
    A, B = randn((*stack, 2048, k), (*stack, k, 2048), device="cuda", dtype=torch.bfloat16)
    for rows in (*kernels, 17, 32, 33, 64, 128):
        (x,) = randn((rows, 2048), device="cuda", dtype=torch.bfloat16)
        index = torch.randint(-1, pairs, (rows,), device="cuda") if pairs else None
        kernel = kernel_of(lowrank.explain_linear(x, A, B, index=index))
        family = "gemv" if kernel in ("warp-shuffle", "tensor-core") else kernel
        assert family in kernels.get(rows, family)
        assert_within_bound(
            lowrank.linear(x, A, B, index=index), plain_linear, x, A, B, index=index
        )


@needs_hopper
@pytest.mark.parametrize(("rows", "kernel"), [(200, "few-rows"), (5000, "thin")])
def test_one_adapter_with_nearly_all_rows(rows, kernel):
    shapes = (rows, 2048), (24, 2048, 16), (24, 16, 2048)
    x, A, B = randn(*shapes, device="cuda", dtype=torch.bfloat16)
    index = torch.full((rows,), 7, device="cuda")
    index[::50] = torch.arange(rows // 50, device="cuda") % 25 - 1
    assert kernel_of(lowrank.explain_linear(x, A, B, index=index)) == kernel
    assert_within_bound(lowrank.linear(x, A, B, index=index), plain_linear, x, A, B, index=index)


@needs_gpu
@pytest.mark.parametrize(("n", "rows"), [(4096, 128), (4096, 1025), (4100, 128), (4100, 129)])
def test_a_large_odd_rank_is_copied_only_for_many_rows(n, rows):
    x, A, B = randn((rows, 4096), (n, 1531), (1531, 4096), device="cuda", dtype=torch.float16)
    assert_within_bound(lowrank.linear(x, A, B), plain_linear, x, A, B)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    lowrank.linear(x, A, B)
    assert (torch.cuda.max_memory_allocated() - before > 2 * A.nbytes) == (rows > 128)


@needs_hopper
@pytest.mark.parametrize("rows", [1, 32, 300])
@pytest.mark.parametrize("has_weight", [False, True])
def test_slices_share_their_launches(rows, has_weight):
    widths, options = (1024, 256, 256), {"device": "cuda", "dtype": torch.bfloat16}
    A, B = randn(*((8, n, 16) for n in widths), **options), randn(*[(8, 16, 512)] * 3, **options)
    x, W = randn((rows, 512), (sum(widths), 512), **options)
    terms = {"index": torch.arange(rows, device="cuda") % 8, "weight": W if has_weight else None}
    with torch.profiler.profile() as profile:
        y = lowrank.packed_linear(x, A, B, **terms)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert sum("lowrank" in name for name in kernels) == 1 + has_weight
    assert_within_bound(y, plain_packed, x, A, B, **terms)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("capture", [False, True])
def test_a_layer_sees_what_the_kernel_before_it_wrote(rows, capture):
    size, options = 1024, {"device": "cuda", "dtype": torch.bfloat16}
    shift = torch.eye(size, **options).roll(1, 0)
    A, B = torch.eye(size, 16, **options), torch.eye(16, size, **options)
    W, start = torch.zeros_like(shift), torch.randint(0, 100, (rows, size), **options)

    def chain():
        x = start
        for step in range(200):
            # Our own kernels write W, and the adapter takes away what that adds to the shift.
            lowrank.linear(A, A, A[:16], scale=float(step % 2), add=shift, out=W)
            x = lowrank.linear(x, A, B, weight=W, scale=-float(step % 2))
        return x

    assert torch.equal(eager_or_replayed(chain, capture), start.roll(200, 1))


@needs_gpu
@pytest.mark.parametrize("pairs", [0, 8])
def test_many_rows_need_memory_of_the_order_of_k_and_no_float32_x(pairs):
    rows, k, stack = 100_000, 16, (pairs,) if pairs else ()
    x, y = randn((rows, 1024), (rows, 1024), device="cuda", dtype=torch.bfloat16)
    A, B = randn((*stack, 1024, k), (*stack, k, 1024), device="cuda")
    index = torch.randint(pairs, (rows,), device="cuda") if pairs else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    lowrank.linear(x, A, B, index=index, out=y)
    assert torch.cuda.max_memory_allocated() - before <= 2 * rows * k * 4
    last = None if index is None else index[-99:]
    assert_within_bound(y[-99:], plain_linear, x[-99:], A, B, index=last)


def test_explain_linear_names_its_reason_on_the_cpu():
    x, W, A, B = signs((3, 8), (4, 8), (4, 2), (2, 8), device="cpu")
    assert "no kernels for cpu" in lowrank.explain_linear(x, [A], [B], weight=W, packed=True)
    assert torch.equal(lowrank.linear(x, A, B, weight=W), F.linear(x, W + A @ B))
