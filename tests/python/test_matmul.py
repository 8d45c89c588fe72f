"""matmul's values, for every size, stride and dtype."""

import lowrank
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DTYPES,
    HALVES,
    assert_within_bound,
    each_dtype,
    embedded,
    kernel_of,
    needs_gpu,
    ones,
    plain_matmul,
    randn,
    signs,
)

layouts = st.fixed_dictionaries(
    {
        "offset": st.sampled_from([0, 0, 1, 2, 4, 7]),
        "padding": st.sampled_from([0, 0, 1, 3, 8]),
        "step": st.sampled_from([1] * 7 + [2]),
        "column_major": st.booleans(),
    }
)
sizes = st.one_of(st.integers(1, 40), st.sampled_from([8, 16, 64, 256, 1024]), st.integers(1, 1500))


def check(A, B, v, **terms):
    result = lowrank.matmul(A, B, v, **terms)
    assert result.dtype == v.dtype and result.is_contiguous()
    assert_within_bound(result, plain_matmul, A, B, v, **terms)


def test_ones_under_both_names(device):
    for function in (lowrank.matmul, lowrank.multiply_low_rank_matrix):
        assert function(*ones(device)).tolist() == [16] * 4
        out = torch.full((4,), torch.nan, device=device)
        assert function(*ones(device), out=out) is out
        assert out.tolist() == [16] * 4


@pytest.mark.parametrize("vectors", [(), (3,), (17,)])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (33, 65), (3424, 64), (1, 65536), (65536, 1)])
def test_odd_sizes(device, n, m, vectors):
    for k in (1, 3, 7, 17, 33, 129, 409):
        A, B, v = signs((n, k), (k, m), (m, *vectors), device=device)
        assert torch.equal(lowrank.matmul(A, B, v).double(), A.double() @ (B.double() @ v.double()))
        if device == "cuda":
            check(*randn((n, k), (k, m), (m, *vectors), device=device, dtype=torch.bfloat16))


@given(
    n=sizes,
    k=sizes,
    m=sizes,
    vectors=st.one_of(st.just(()), st.tuples(st.integers(1, 20))),
    dtype=st.sampled_from(DTYPES),
    how=st.tuples(layouts, layouts, layouts, layouts),
    square=st.booleans(),
)
def test_any_size_stride_offset_and_dtype(device, n, k, m, vectors, dtype, how, square):
    torch.manual_seed(n * k + m)
    n = m if square else n
    A, B, v, out, middle, diagonal = randn(
        (n, k), (k, m), (m, *vectors), (n, *vectors), (k,), (n,), device=device, dtype=dtype
    )
    A, B, v, out = (
        embedded(values, **layout)
        for values, layout in zip((A, B, v, out * torch.nan), how, strict=True)
    )
    terms = (
        {"middle": embedded(middle, **how[0]), "diagonal": embedded(diagonal, **how[1])}
        if square
        else {}
    )
    check(A, B, v, **terms)
    lowrank.matmul(A, B, v, out=out, **terms)
    assert_within_bound(out, plain_matmul, A, B, v, **terms)


@pytest.mark.parametrize("offset", [1, 2, 4])
@pytest.mark.parametrize("operand", range(3))
def test_alignment(device, operand, offset):
    operands = randn((64, 8), (8, 64), (64,), device=device, dtype=torch.float16)
    operands[operand] = embedded(operands[operand], offset=offset)
    check(*operands)
    operands[1] = embedded(operands[1], padding=1)
    check(*operands)


@each_dtype
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 9, 3), (5, 3, 7), (7,)],
        [(9, 3), (3, 7), (4, 2, 7, 3)],
        [(9, 3), (3, 7), (6, 7, 1)],
        [(4, 1, 9, 3), (5, 3, 7), (4, 5, 7, 2)],
        [(2, 1, 3, 9, 3), (4, 1, 3, 7), (2, 4, 1, 7, 2)],
        [(3000, 8, 8), (3000, 8, 8), (3000, 8, 8)],
        [(777, 5, 3), (3, 7), (777, 7, 1)],
        [(6, 300, 24), (6, 24, 200), (6, 200, 5)],
        [(9, 200, 40), (9, 40, 300), (300,)],
    ],
    ids=str,
)
def test_batches_broadcast(device, dtype, shapes):
    A, B, v = randn(*shapes, device=device, dtype=dtype)
    check(A, B, v)
    check(A.mT.contiguous().mT, B, v)
    assert lowrank.matmul(A, B, v).shape == ((A @ B) @ v).shape


@each_dtype
@pytest.mark.parametrize("vectors", [(), (5,), (300,)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_middle_and_diagonal(device, dtype, batch, vectors):
    U, s, d, v = randn(
        (130, 7), (*batch, 7), (*batch, 130), (130, *vectors), device=device, dtype=dtype
    )
    for diagonal in (None, d, 0.5, torch.tensor(-2.0, device=device), torch.tensor(3.0)):
        result = lowrank.matmul(U, U.T, v, middle=s, diagonal=diagonal)
        same = diagonal.to(device) if isinstance(diagonal, torch.Tensor) else diagonal
        assert_within_bound(result, plain_matmul, U, U.T, v, middle=s, diagonal=same)


def test_straight_from_svd_lowrank(device):
    A, B, v = randn((60, 4), (4, 50), (50,), device=device, dtype=torch.float64)
    U, s, V = torch.svd_lowrank(A @ B, q=6)
    torch.testing.assert_close(lowrank.matmul(U, V.T, v, middle=s), A @ B @ v)


@pytest.mark.parametrize("vectors", [1, 64, 4096])
def test_b_v_beyond_float16_is_no_overflow(device, vectors):
    A = torch.full((2, 1), 2.0**-10, device=device, dtype=torch.float16)
    B, v = A.new_full((1, 1024), 16), A.new_full((1024, vectors), 16)
    assert bool((lowrank.matmul(A, B, v) == 256).all())
    assert bool((lowrank.matmul(A, B, v[:, 0]) == 256).all())
    assert bool((lowrank.matmul(A.expand(3, 2, 1), B, v, middle=A.new_full((1,), 2)) == 512).all())
    v[:, ::2] = 1
    add = A.new_ones(vectors, 2)
    lowrank.linear(v.T, A, B, A.new_ones(2), scale=0.5, add=add, out=add)
    assert bool((add[::2] == 10).all()) and bool((add[1::2] == 130).all())


@pytest.mark.parametrize("scale", [0.0, 2.0**-20])
def test_b_v_beyond_float16_is_kept_whole_for_the_gradient(device, scale):
    A = torch.zeros(2, 1, device=device, dtype=torch.float16, requires_grad=True)
    B, x = A.new_full((1, 1024), 16), A.new_full((4096, 1024), 16)
    y = lowrank.linear(x, A, B, scale=scale)
    y.sum().backward()
    assert bool((y == 0).all()) and A.grad.tolist() == [[scale * 2**30]] * 2


@each_dtype
@pytest.mark.parametrize("empty", range(4))
def test_empty(device, dtype, empty):
    n, k, m, b = (0 if i == empty else size for i, size in enumerate((4, 2, 8, 3)))
    A, B, v, bias, add = randn(
        (n, k), (k, m), (m, b), (n,), (b, n), device=device, dtype=dtype, grad=True
    )
    results = [
        lowrank.matmul(A, B, v),
        lowrank.matmul(A, B, v.sum(-1)),
        lowrank.linear(v.T, A, B, bias, add=add),
    ]
    assert torch.equal(results[0], A.new_zeros(n, b))
    assert torch.equal(results[1], A.new_zeros(n))
    assert torch.equal(results[2], add + bias)
    sum(result.sum() for result in results).backward()
    for leaf in (A, B, v):
        assert torch.equal(leaf.grad, torch.zeros_like(leaf))


def test_expanded_operands_and_gradient(device):
    A, B, _ = ones(device, grad=True)
    v = torch.tensor(2.0, device=device, requires_grad=True).expand(8)
    v.retain_grad()
    y = lowrank.matmul(A, B, v)
    y.sum().backward()
    assert [part.unique().tolist() for part in (y, A.grad, B.grad, v.grad)] == [
        [32],
        [16],
        [8],
        [8],
    ]
    assert lowrank.matmul(A[:1].expand(4, 2), B[:, :1].expand(2, 8), v).tolist() == [32] * 4


def test_complex_integer_and_sparse_go_through_aten(device):
    A, B, v = randn((6, 2), (2, 6), (6,), device=device, dtype=torch.complex128)
    torch.testing.assert_close(
        lowrank.matmul(A.conj(), B, v, diagonal=2j), A.conj() @ B @ v + 2j * v
    )
    assert lowrank.matmul(*ones("cpu", torch.int64)).tolist() == [16] * 4
    A, B, v = ones(device)
    assert lowrank.matmul(A, B.to_sparse(), v).tolist() == [16] * 4


def test_negative_views(device):
    A, B, v = ones(device)
    assert lowrank.matmul(torch._neg_view(A), B, v).tolist() == [-16] * 4
    out = torch._neg_view(v.new_zeros(4))
    assert lowrank.matmul(A, B, torch._neg_view(v), out=out).tolist() == [-16] * 4


def test_meta_tensors():
    y = lowrank.matmul(*randn((3, 5, 2), (2, 7), (7, 4), device="meta", dtype=torch.float16))
    assert (y.shape, y.dtype, y.is_meta) == ((3, 5, 4), torch.float16, True)


def test_infinities_and_nan_stay_where_they_belong(device):
    A, B, v = signs((40, 9), (9, 33), (33, 3), device=device)
    A[7, 8], v[32, 1] = torch.nan, torch.inf
    for dtype in (torch.float32, *HALVES):
        expected = torch.ones(40, 3, dtype=torch.bool, device=device)
        expected[7], expected[:, 1] = False, False
        assert torch.equal(
            lowrank.matmul(A.to(dtype), B.to(dtype), v.to(dtype)).isfinite(), expected
        )


@needs_gpu
def test_offsets_beyond_32_bits():
    x = torch.ones(65537, 8, device="cuda", dtype=torch.bfloat16)
    x[-1] = 2
    A, B = x.new_ones(32768, 1), x.new_ones(1, 8)
    for factors, index in (
        ((A, B), None),
        ((A[None], B[None]), x.new_zeros(65537, dtype=torch.int32)),
    ):
        y = lowrank.linear(x, *factors, index=index)
        assert [part.item() for part in (*y[:-1].aminmax(), *y[-1].aminmax())] == [8, 8, 16, 16]
    spread = y.view(-1).as_strided((3, 16), (2**30, 1)).normal_()
    check(spread, *randn((16, 40), (40,), device="cuda", dtype=torch.bfloat16))


@needs_gpu
@each_dtype
@pytest.mark.parametrize("vectors", [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 256, 257])
def test_each_side_of_the_planners_thresholds(dtype, vectors):
    for k in (16, 409):
        check(*randn((2048, k), (k, 1024), (1024, vectors), device="cuda", dtype=dtype))


@needs_gpu
def test_each_side_of_the_hand_over_to_cublas():
    A, B, v = randn((4096, 16), (16, 4096), (4096, 4096), device="cuda", dtype=torch.float16)
    handed = [b for b in range(1, 4097) if kernel_of(lowrank.explain(A, B, v[:, :b])) == "aten"]
    assert handed[0] > 16 and handed[-1] == 4096
    assert "reason: " in lowrank.explain(A, B, v)
    for b in (handed[0] - 1, handed[0]):
        check(A, B, v[:, :b])


@needs_gpu
@pytest.mark.parametrize(
    ("shapes", "dtype", "kernel"),
    [
        ([(5000, 1000), (1000, 4000), (4000,)], torch.float32, "warp-shuffle"),
        ([(100000, 15), (15, 100000), (100000, 11)], torch.float32, "register-tile"),
        ([(2**16, 8, 8)] * 3, torch.float32, "small-batch"),
        ([(2**16 + 3, 200, 32), (32, 8), (8, 1)], torch.bfloat16, "small-batch"),
        ([(2**16 + 3, 300, 40), (40, 8), (8, 1)], torch.bfloat16, None),
        ([(100, 20000), (20000, 300), (300,)], torch.float32, None),
        ([(9, 3), (3, 9_000_001), (9_000_001,)], torch.float32, None),
    ],
    ids=str,
)
def test_large_problems(shapes, dtype, kernel):
    operands = randn(*shapes, device="cuda", dtype=dtype)
    assert kernel in (None, kernel_of(lowrank.explain(*operands)))
    check(*operands)


def test_explain_on_the_cpu():
    assert lowrank.explain(*ones("cpu")) == "kernel: aten\nreason: there are no kernels for cpu"
