"""Dropout, the backward kernels, and what a step saves."""

import gc

import lowrank
import pytest
import torch
from support import (
    HALVES,
    assert_near,
    embedded,
    kernel_of,
    needs_gpu,
    needs_hopper,
    plain_linear,
    randn,
    saved_bytes,
    stale_nan,
    wide,
)
from torch.autograd import gradcheck, gradgradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


def mask_of(x, probability):
    """The scaled mask that the next call would draw, which the identity for A @ B shows."""
    identity = torch.eye(x.shape[-1], device=x.device, dtype=torch.float64)
    with torch.random.fork_rng():
        return lowrank.linear(
            torch.ones_like(x, dtype=torch.float64), identity, identity, dropout=probability
        )


def test_dropout_keeps_its_share_and_follows_the_generator(device):
    x = torch.ones(512, 256, device=device)
    first = mask_of(x, 0.25)
    assert first.unique().tolist() == [0, 1 / 0.75] and abs(first.mean().item() - 1) < 0.01
    assert (first.mean(0) - 1).abs().max() < 0.15 and (first.mean(1) - 1).abs().max() < 0.2
    assert torch.equal(mask_of(x, 0.25), first)
    torch.manual_seed(1)
    assert abs(((mask_of(x, 0.25) > 0) == (first > 0)).double().mean().item() - 0.625) < 0.01
    A = x.new_ones(256, 1)
    assert torch.equal(lowrank.linear(x, A, A.T, weight=x[:256], dropout=1), x * 256)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("wide_factors", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("pairs", [0, 3])
@pytest.mark.parametrize(
    ("rows", "n", "k", "m"),
    [(5, 72, 16, 136), (700, 520, 40, 264), (90, 33, 7, 65), (128, 264, 8, 520)],
)
def test_values_and_gradients_of_a_layer(
    device, dtype, wide_factors, dropout, pairs, rows, n, k, m
):
    stack = (pairs,) if pairs else ()
    x, W, dy = (
        own / 4 for own in randn((2, rows, m), (n, m), (2, rows, n), device=device, dtype=dtype)
    )
    A, B = (
        own / 4
        for own in randn(
            (*stack, n, k),
            (*stack, k, m),
            device=device,
            dtype=torch.float32 if wide_factors else dtype,
        )
    )
    leaves = [own.requires_grad_() for own in (x, W, A, B)]
    index = torch.randint(-1, pairs, (2, rows), device=device) if pairs else None
    mask = mask_of(x, dropout)
    y = lowrank.linear(x, A, B, weight=W, scale=0.5, dropout=dropout, index=index)
    x, W, A, B = wide(leaves)
    exact = x @ W.T + plain_linear(x * mask, A, B, scale=0.5, index=index)
    tolerance = torch.finfo(dtype).eps * (4 if dtype in HALVES else 64)
    assert_near(y, exact, tolerance)
    both = (torch.autograd.grad(result, leaves, dy.to(result.dtype)) for result in (y, exact))
    for gradient, expected in zip(*both, strict=True):
        assert gradient.dtype == expected.dtype
        assert_near(gradient, expected.double(), tolerance)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("wide_factors", [False, True])
@pytest.mark.parametrize(("k", "run"), [(32, 160), (40, 159), (40, 160), (131, 530)])
def test_gradients_for_an_index_of_long_runs(device, dtype, wide_factors, k, run):
    x, dy = (own / 4 for own in randn((6, run, 72), (6, run, 88), device=device, dtype=dtype))
    factor_dtype = torch.float32 if wide_factors else dtype
    A, B = (own / 4 for own in randn((4, 88, k), (4, k, 72), device=device, dtype=factor_dtype))
    index = torch.tensor([2, -1, 0, 2, 3, 2], device=device)
    dy[4, 7, 1] = torch.nan
    leaves = [own.requires_grad_() for own in (x, A, B)]
    y = lowrank.linear(*leaves, scale=0.5, index=index)
    exact = plain_linear(*wide(leaves), scale=0.5, index=index)
    both = (torch.autograd.grad(result, leaves, dy.to(result.dtype)) for result in (y, exact))
    for gradient, expected in zip(*both, strict=True):
        assert torch.equal(gradient.isnan(), expected.isnan())
        assert_near(
            gradient.nan_to_num(), expected.double().nan_to_num(), 4 * torch.finfo(dtype).eps
        )


@needs_gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [128, 129, 2047, 2048])
def test_half_gradients_on_each_side_of_the_float32_product_and_the_long_sum(rows, dtype):
    shapes = (rows, 8192), (8192, 128), (128, 8192), (rows, 8192)
    *leaves, dy = (own / 8 for own in randn(*shapes, device="cuda", dtype=dtype))
    results = lowrank.linear(*(own.requires_grad_() for own in leaves)), plain_linear(*wide(leaves))
    both = (torch.autograd.grad(y, leaves, dy.to(y.dtype)) for y in results)
    for gradient, expected in zip(*both, strict=True):
        assert_near(gradient, expected.double(), 2 * torch.finfo(dy.dtype).eps)


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_float16_gradients_of_a_large_rank_survive_a_large_b_x(compiled):
    shapes = (600, 4096), (4096, 128), (128, 4096), (600, 4096)
    sizes = 2.0**8, 2.0**-12, 2.0**4, 2.0**-12
    operands = randn(*shapes, device="cuda")
    x, A, B, dy = ((own * size).half() for own, size in zip(operands, sizes, strict=True))
    leaves = A.requires_grad_(), B.requires_grad_()
    linear = torch.compile(lowrank.linear, fullgraph=True) if compiled else lowrank.linear
    results = linear(x, A, B), plain_linear(*wide([x, A, B]))
    both = (torch.autograd.grad(y, leaves, dy.to(y.dtype)) for y in results)
    assert (x @ B.T).isinf().any()
    for gradient, expected in zip(*both, strict=True):
        assert_near(gradient, expected.double(), 2 * torch.finfo(dy.dtype).eps)


def test_derivatives_with_dropout(device):
    def layer(x, W, A, B):
        torch.manual_seed(3)
        return lowrank.linear(x, A, B, weight=W, dropout=0.4)

    inputs = randn((3, 6), (5, 6), (5, 2), (2, 6), device=device, dtype=torch.float64, grad=True)
    assert gradcheck(layer, inputs, fast_mode=True) and gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile"])
def test_the_backward_pass_draws_the_forward_mask(device, how):
    x = torch.ones(300, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    identity = torch.eye(64, device=device, requires_grad=True)

    def drop(x):
        return lowrank.linear(x, identity, identity, dropout=0.5) * 1

    step = {
        "checkpoint": lambda x: checkpoint(drop, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(drop, x, use_reentrant=True),
        "compile": torch.compile(drop, fullgraph=True),
    }[how]
    y = step(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 2] and torch.equal(x.grad, y) and not torch.equal(step(x), y)


def test_checkpointing_frees_what_it_computed_again(device):
    x, A, B = randn((8, 16), (16, 4), (4, 16), device=device, grad=True)
    storages = []

    def block(x):
        hidden = x.exp()
        storages.append(StorageWeakRef(hidden.untyped_storage()))
        return lowrank.linear(hidden, A, B)

    checkpoint(block, x, use_reentrant=False).sum().backward()
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True]


@needs_hopper
def test_checkpointing_stops_before_the_last_layers_gemm():
    x, W = randn((4096, 2048), (2048, 2048), device="cuda", dtype=torch.bfloat16)
    A, B = randn((2048, 16), (16, 2048), device="cuda", grad=True)
    plain = lowrank.linear(x, A, B, weight=W)
    with torch.profiler.profile() as profile:
        y = checkpoint(lambda x: lowrank.linear(x, A, B, weight=W), x, use_reentrant=False)
        gradients = torch.autograd.grad(y, (A, B), y)
        torch.cuda.synchronize()
    assert sum("base_gemm::gemm_kernel" in event.name for event in profile.events()) == 1
    assert torch.equal(y, plain)
    assert all(map(torch.equal, gradients, torch.autograd.grad(plain, (A, B), y)))


def test_a_step_saves_only_x_and_b_x(device):
    x, W = randn((512, 256), (128, 256), device=device, dtype=torch.bfloat16)
    A, B = randn((128, 8), (8, 256), device=device, grad=True)

    def saved():
        return saved_bytes(
            lambda: lowrank.linear(x, A, B, weight=W, dropout=0.1), besides=(A, B, W)
        )

    t_and_seed = 512 * 8 * 4 + 8
    assert saved() == x.nbytes + t_and_seed
    x.requires_grad_(), B.requires_grad_(False)
    assert saved() == t_and_seed


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("form", [lambda stack: stack, list], ids=["stack", "list"])
def test_nan_stays_with_its_own_adapter(device, dtype, form):
    A, B, x = (torch.ones(s, device=device, dtype=dtype) for s in [(3, 8, 2), (3, 2, 8), (4, 8)])
    x[1] = x[3] = torch.nan
    index = torch.tensor([0, -1, 1, 2], device=device)
    lowrank.linear(
        x, form(A.requires_grad_()), form(B.requires_grad_()), index=index
    ).sum().backward()
    assert [own.grad[:2].unique().tolist() for own in (A, B)] == [[8], [8]]
    assert bool(A.grad[2].isnan().all() and B.grad[2].isnan().all())


@needs_gpu
@pytest.mark.parametrize("k", [8, 64])
@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**60])
def test_float32_gradients_keep_their_range_beside_float16_rows(k, size):
    x, dy = randn((4096, 4096), (4096, 4096), device="cuda", dtype=torch.float16)
    x *= 2 ** torch.linspace(-10, 10, 4096, device="cuda").half()[:, None]
    A, B = randn((4096, k), (k, 4096), device="cuda")
    sizes = size * 2.0 ** -torch.arange(k, device="cuda").remainder(40)
    leaves = [(A / sizes).requires_grad_(), (B * sizes[:, None]).requires_grad_()]
    results = lowrank.linear(x, *leaves), plain_linear(*wide([x, *leaves]))
    ours, exact = (torch.autograd.grad(y, leaves, dy.to(y.dtype)) for y in results)
    assert_near(ours[0] / sizes, exact[0] / sizes, 2.0**-14)
    assert_near(ours[1] * sizes[:, None], exact[1] * sizes[:, None], 2.0**-14)


@needs_gpu
@pytest.mark.parametrize("pairs", [0, 1024])
def test_the_backward_kernels_run_repeat_and_copy_nothing_large(pairs):
    stack = (pairs,) if pairs else ()
    x, dy = randn((8192, 1024), (8192, 1024), device="cuda", dtype=torch.float16)
    A, B = randn((*stack, 1024, 8), (*stack, 8, 1024), device="cuda", grad=True)
    index = torch.randint(pairs, (8192,), device="cuda") if pairs else None
    y = lowrank.linear(x.requires_grad_(), A, B, dropout=0.1, index=index, scale=2.0**-6)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile() as profile:
        first = torch.autograd.grad(y, (x, A, B), dy, retain_graph=True)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - before < sum(own.nbytes for own in first) + x.nbytes
    assert sum("_pass_kernel" in event.name for event in profile.events()) == 2
    for _ in range(20):
        assert all(
            map(torch.equal, torch.autograd.grad(y, (x, A, B), dy, retain_graph=True), first)
        )


@needs_hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("wide_factors", [False, True])
@pytest.mark.parametrize(
    ("k", "dropout", "has_bias"), [(16, 0, False), (5, 0, True), (61, 0.25, True), (64, 0, False)]
)
def test_the_up_projection_inside_the_base_gemm(dtype, wide_factors, k, dropout, has_bias):
    rows, n, m = 3 * 5191, 2024, 1016  # No tile is whole along any of them.
    x, W, dy = (
        own / 4
        for own in randn((3, rows // 3, m), (n, m), (3, rows // 3, n), device="cuda", dtype=dtype)
    )
    A, B, bias = (
        own / 4
        for own in randn(
            (n, k), (k, m), (n,), device="cuda", dtype=torch.float32 if wide_factors else dtype
        )
    )
    W = embedded(W, offset=8, padding=8, column_major=k == 5)
    terms = {"bias": bias if has_bias else None, "weight": W, "scale": 0.3, "dropout": dropout}
    assert kernel_of(lowrank.explain_linear(x, A, B, **terms)) == "base-gemm"
    leaves = [own.requires_grad_() for own in (x, A, B)]
    mask = mask_of(x, dropout)
    stale_nan("cuda")
    y = lowrank.linear(x, A, B, **terms)
    exact = wide(x) @ wide(W).T + plain_linear(wide(x) * mask, *wide([A, B, terms["bias"]]), 0.3)
    tolerance = 2 * torch.finfo(dtype).eps
    assert_near(y, exact, tolerance)
    gradients = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    for gradient, expected in zip(
        gradients, torch.autograd.grad(exact, leaves, dy.double()), strict=True
    ):
        assert_near(gradient, expected.double(), tolerance)
    for _ in range(20):
        assert all(
            map(torch.equal, torch.autograd.grad(y, leaves, dy, retain_graph=True), gradients)
        )


@needs_hopper
def test_the_base_gemm_keeps_range_and_rows_apart():
    x = torch.full((16896, 1024), 16.0, device="cuda", dtype=torch.float16)
    W, A, B = x[:1024] * 2.0**-14, x[:1024, :1] * 2.0**-14, x[:1]
    x[5000, 3] = torch.nan
    assert kernel_of(lowrank.explain_linear(x, A, B, weight=W)) == "base-gemm"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lowrank.linear(x, A, B, weight=W)
    graph.replay()
    assert y[5000].isnan().all() and int((y != 16 + 256).sum()) == 1024


@needs_gpu
def test_each_replay_of_a_graph_draws_a_new_mask():
    x = torch.ones(300, 64, device="cuda", dtype=torch.bfloat16)
    identity = torch.eye(64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lowrank.linear(x, identity, identity, dropout=0.5)
    first, second = (graph.replay() or y.clone() for _ in range(2))
    assert second.unique().tolist() == [0, 2] and not torch.equal(first, second)
