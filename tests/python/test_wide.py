"""Large ranks with tens or hundreds of half-precision rows."""

from concurrent.futures import ThreadPoolExecutor

import lowrank
import pytest
import torch
from support import (
    HALVES,
    assert_near,
    assert_within_bound,
    eager_or_replayed,
    embedded,
    kernel_of,
    needs_hopper,
    plain_linear,
    randn,
    stale_nan,
    wide,
)

pytestmark = needs_hopper


def wide_linear(x, A, B, **terms):
    assert kernel_of(lowrank.explain_linear(x, A, B, **terms)) == "wide"
    return lowrank.linear(x, A, B, **terms)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("k", [328, 331, 334])
@pytest.mark.parametrize("rows", [67, 77, 130])
def test_values_and_gradients(dtype, k, rows):
    n, m = 2056, 1544
    shapes = (rows, m), (n, k), (k, m), (n,), (rows, n)
    x, A, B, bias, add = (own / 4 for own in randn(*shapes, device="cuda", dtype=dtype))
    leaves = [embedded(own, offset=8, padding=8).requires_grad_() for own in (x, A, B)]
    terms = {"bias": bias, "add": add, "scale": 0.3}
    stale_nan("cuda")
    y = wide_linear(*leaves, **terms)
    assert_within_bound(y, plain_linear, *leaves, **terms)
    exact = plain_linear(*wide(leaves), scale=0.3)
    both = (torch.autograd.grad(result, leaves, add.to(result.dtype)) for result in (y, exact))
    for gradient, expected in zip(*both, strict=True):
        assert_near(gradient, expected.double(), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("size", [2.0**-14, 2.0**10])
def test_b_x_may_leave_the_range_of_float16(size):
    x = torch.full((40, 1024), size, device="cuda", dtype=torch.float16)
    A, B = x.new_full((1024, 129), 1 / size), x.new_full((129, 1024), size)
    assert wide_linear(x, A, B, scale=2.0**-10 / size).unique().tolist() == [129]


def test_nan_stays_in_its_row_of_x_or_of_a():
    x, A, B = (
        torch.ones(shape, device="cuda", dtype=torch.bfloat16)
        for shape in [(40, 1024), (1024, 129), (129, 1024)]
    )
    x[7, 0] = A[100, 0] = torch.nan
    y = wide_linear(x, A, B)
    assert y[7].isnan().all() and y[:, 100].isnan().all() and y.isnan().sum() == 1024 + 39


def test_a_new_thread():
    x, A, B = randn((40, 1024), (1024, 129), (129, 1024), device="cuda", dtype=torch.bfloat16)
    expected = wide_linear(x, A, B)
    out = torch.empty_like(expected)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(lowrank.linear, x, A, B, out=out).result(), expected)


@pytest.mark.parametrize("capture", [False, True])
def test_it_sees_what_the_kernel_before_it_wrote(capture):
    identity = torch.eye(1024, device="cuda", dtype=torch.bfloat16)
    shifts = identity.roll(1, 0), identity.roll(2, 0)
    thin = identity[:, :16].contiguous()
    A, start = torch.zeros_like(identity), torch.randint_like(identity[:64], 100)

    def chain():
        x = start
        for step in range(200):
            lowrank.linear(thin, thin, thin[:16], scale=0.0, add=shifts[step % 2], out=A)
            x = wide_linear(x, A, identity)
        return x

    assert torch.equal(eager_or_replayed(chain, capture), start.roll(300, 1))
