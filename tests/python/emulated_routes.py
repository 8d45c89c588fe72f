"""The GPU's routes, taken by CPU tensors. test_emulated.py runs this with the emulator loaded."""

import lowrank
import pytest
import torch
from support import (
    assert_near,
    assert_within_bound,
    plain_bottleneck,
    plain_linear,
    plain_packed,
    randn,
)

BF16, FP16 = torch.bfloat16, torch.float16


def aten_ops(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("sizes", "dtype", "terms", "words"),
    [
        ((8, 64, 8, 64), BF16, "weight", "kernel: layer"),
        (
            (1100, 60, 8, 64),
            BF16,
            "weight",
            "steps: the base layer by cuBLAS, then the product: our",
        ),
        ((1100, 64, 8, 64), BF16, "weight add", "our kernel, then the base layer by cuBLAS"),
        (
            (1100, 16, 100, 16),
            BF16,
            "bias",
            "padded copies of the factors, then the product: cuBLAS",
        ),
        ((1100, 16, 104, 16), FP16, "bias add", "cuBLAS with float16's guard"),
        ((768, 512, 8, 256), BF16, "weight bias", "B v: our kernel, then the base layer with"),
    ],
)
def test_a_call_does_what_explain_says(sizes, dtype, terms, words):
    rows, n, k, m = sizes
    x, A, B, W, bias, add = randn((rows, m), (n, k), (k, m), (n, m), (n,), (rows, n), dtype=dtype)
    given = {
        name: own for name, own in {"weight": W, "bias": bias, "add": add}.items() if name in terms
    }
    plan = lowrank.explain_linear(x, A, B, **given)
    assert words in plan
    seen = aten_ops(lambda: lowrank.linear(x, A, B, **given))
    assert bool(seen & {"aten::mm", "aten::addmm", "aten::addmm_"}) == (
        "cuBLAS" in plan.partition("steps")[2].partition("\n")[0]
    )
    assert_within_bound(lowrank.linear(x, A, B, **given), plain_linear, x, A, B, **given)


@pytest.mark.parametrize("rows", [8, 1100])
@pytest.mark.parametrize(("activation", "value"), [("sigmoid", -16), ("silu", -19)])
def test_the_tail_of_an_activation_does_not_underflow_float16(rows, activation, value):
    x, A, B = (torch.zeros(shape, dtype=FP16) for shape in ((rows, 16), (16, 104), (104, 16)))
    x[:], A[:, 0], B[0] = 1, 2.0**14, value / 16
    exact = plain_bottleneck(x.double(), A.double(), B.double(), activation=activation)
    assert_near(lowrank.bottleneck(x, A, B, activation=activation), exact, 2.0**-9)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_float16_gradients_of_a_large_rank_keep_the_range_of_each_rank(batch):
    A, B, v, dy = randn((*batch, 20, 72), (*batch, 72, 24), (*batch, 24, 5), (*batch, 20, 5))
    sizes = 2.0 ** (12 * (torch.arange(72) % 2) - 12)  # B v is near 2^-20 in every other rank.
    leaves = [own.half().requires_grad_() for own in (A / 2**8, B * sizes[:, None])]
    v, dy = (v / 2**10).half(), (dy * 2**10).half()
    with torch.profiler.profile() as profile:
        ours = torch.autograd.grad(lowrank.matmul(*leaves, v), leaves, dy)
    assert "lowrank::contract_to_float16" in {event.name for event in profile.events()}
    wide = [own.detach().double().requires_grad_() for own in leaves]
    exact = torch.autograd.grad(wide[0] @ (wide[1] @ v.double()), wide, dy.double())
    assert_near(ours[0] / sizes, exact[0] / sizes, 2.0**-9)
    assert_near(ours[1], exact[1], 2.0**-9)


def test_rounded_factors_give_the_bits_of_bfloat16_ones():
    x, A, B = randn((200, 64), (24, 72), (72, 64))
    x, rounded = x.bfloat16(), (A.bfloat16(), B.bfloat16())
    plan = lowrank.explain_linear(x, *rounded)
    assert lowrank.explain_linear(x, A, B) == f"{plan}\nfactors: rounded to bfloat16 first"
    assert torch.equal(lowrank.linear(x, A, B), lowrank.linear(x, *rounded))


@pytest.mark.parametrize(("n", "m"), [(24, 16), (24, 1), (1, 16)])
def test_a_stack_whose_pairs_are_interleaved_is_copied(n, m):
    x, A, B = randn((50, m), (n, 8, 5), (8, m, 5), dtype=BF16)
    A, B, index = A.permute(2, 0, 1), B.permute(2, 0, 1), torch.arange(50) % 6 - 1
    assert "copied to contiguous rows" in lowrank.explain_linear(x, A, B, index=index)
    assert_within_bound(lowrank.linear(x, A, B, index=index), plain_linear, x, A, B, index=index)
    leaf = B.detach().requires_grad_()  # Its gradient alone needs a product without rows.
    ours, exact = (
        torch.autograd.grad(f(x.to(t), A.to(t), leaf.to(t), index=index).sum(), leaf)[0]
        for f, t in ((lowrank.linear, BF16), (plain_linear, torch.float64))
    )
    assert_near(ours, exact.double(), 0.02)


@pytest.mark.parametrize("widths", [(0,), (5, 0, 3)])
@pytest.mark.parametrize("run", [0, 6])
def test_a_slice_without_columns_beside_strided_runs(widths, run):
    x, B, *A = randn((3, run, 24), (4, 8, 16), *((4, n, 8) for n in widths))
    operands = x[..., :16], A, [B] * len(A)
    index = torch.tensor([2, -1, 0])
    y = lowrank.packed_linear(*operands, index=index)
    assert_within_bound(y, plain_packed, *operands, index=index)


def gemm_operands(dtype):
    x, A, B, W = randn((256, 128), (3, 2048, 8), (3, 8, 128), (2048, 128), dtype=dtype)
    return x, A, B, {"weight": W, "index": torch.arange(256) % 4 - 1}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_base_gemm_keeps_a_nan_to_the_rows_of_its_pair(dtype):
    x, A, B, terms = gemm_operands(dtype)
    assert "base-gemm" in lowrank.explain_linear(x, A, B, **terms)
    clean = lowrank.linear(x, A, B, **terms)
    A[1, 5, 2] = B[2, 0, 0] = torch.nan
    y, index = lowrank.linear(x, A, B, **terms), terms["index"]
    assert torch.equal(y[index < 1], clean[index < 1])
    assert y[index == 1, 5].isnan().all() and y[index == 2].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_base_gemm_keeps_a_nan_to_the_columns_of_its_slice(dtype):
    x, A, B, terms = gemm_operands(dtype)
    A, B = [own.contiguous() for own in A.split([1000, 8, 1040], 1)], [B, B * torch.nan, B]
    assert "base-gemm" in lowrank.explain_linear(x, A, B, **terms, packed=True)
    is_nan = lowrank.packed_linear(x, A, B, **terms).isnan().any(0)
    assert is_nan.nonzero().flatten().tolist() == list(range(1000, 1008))


def test_the_base_gemm_keeps_float16_ranks_of_any_size_side_by_side():
    x, A, B, terms = gemm_operands(FP16)
    for own in (x, A, B, terms["weight"]):
        own.zero_()
    x[:, 0], B[:, 0, 0], A[:, 0, 0] = 2.0**12, 2.0**12, 2.0**-14  # B x is 2^24 here,
    x[:, 1], B[:, 1, 1], A[:, 1, 1] = 2.0**-12, 2.0**-12, 2.0**14  # and 2^-24 here.
    assert "base-gemm" in lowrank.explain_linear(x, A, B, **terms)
    y = lowrank.linear(x, A, B, **terms)[terms["index"] >= 0]
    assert (y[:, 0] == 2.0**10).all() and (y[:, 1] == 2.0**-10).all()


@pytest.mark.parametrize("rows", [1, 8, 100, 1100])
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_change_neither_the_route_nor_a_bit(rows, packed):
    x, A, B, W = randn((rows, 64), (64, 8), (8, 64), (64, 64), dtype=BF16)
    A.requires_grad_()
    factors = (list(A.split(32)), [B, B]) if packed else (A, B)
    call = lowrank.packed_linear if packed else lowrank.linear
    plan, y = (
        lowrank.explain_linear(x, *factors, weight=W, packed=packed),
        call(x, *factors, weight=W),
    )
    with torch.no_grad():
        assert lowrank.explain_linear(x, *factors, weight=W, packed=packed) == plan
        assert torch.equal(call(x, *factors, weight=W), y)


@pytest.mark.parametrize(
    ("rows", "m", "k"), [(40, 64, 8), (40, 9, 8), (40, 64, 72), (2048, 256, 8)]
)
def test_a_training_step_with_dropout_or_the_base_gemm(rows, m, k):
    n, dropout = (512, 0) if rows > 1000 else (24, 0.5)
    x, A, B, W, dy = randn((rows, m), (n, k), (k, m), (n, m), (rows, n), dtype=BF16)
    results = []
    for dtype in (BF16, torch.float64):
        leaves = [own.to(dtype).requires_grad_() for own in (x, A, B)]
        torch.manual_seed(1)
        y = (
            lowrank.linear(*leaves, weight=W.to(dtype), dropout=dropout)
            if dropout or dtype == BF16
            else plain_linear(*leaves, weight=W.to(dtype))
        )
        results.append([y, *torch.autograd.grad(y, leaves, dy.to(dtype))])
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact, 0.02)


@pytest.mark.parametrize("has_add", [False, True])
def test_a_gemm_that_waits_for_the_saved_tensors_gives_the_same(has_add):
    rows, n, m = (1100, 64, 64) if has_add else (2048, 512, 256)
    x, W, add = randn((rows, m), (n, m), (rows, n), dtype=BF16)
    A, B = randn((n, 8), (8, m), dtype=BF16, grad=True)
    terms = {"weight": W, "add": add if has_add else None}
    assert "then the base layer" in lowrank.explain_linear(x, A, B, **terms)
    expected, inner = lowrank.linear(x, A, B, **terms), []

    def pack(tensor):
        if not inner:  # A call inside a hook must not wait too.
            inner.append(lowrank.linear(x, A.detach(), B.detach(), **terms).clone())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = lowrank.linear(x, A, B, **terms)
    assert torch.equal(y, expected) and torch.equal(inner[0], expected)
