"""Gradients, forward mode, torch.func and autocast, beside PyTorch's."""

import lowrank
import pytest
import torch
from support import HALVES, assert_near, ones, plain_linear, plain_matmul, randn, wide
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode


def with_terms(matmul):
    return lambda A, B, v, middle, diagonal: matmul(A, B, v, middle=middle, diagonal=diagonal)


def cases(matmul, linear, device, n=5, k=2, m=6, b=3):
    """By name: a function of float tensors, and their shapes."""
    index = torch.arange(b, device=device) % 4 - 1
    return {
        "vector": (matmul, [(n, k), (k, m), (m,)]),
        "vectors": (matmul, [(n, k), (k, m), (m, b)]),
        "shared factors": (matmul, [(n, k), (k, m), (2, m, b)]),
        "broadcast": (matmul, [(2, 1, n, k), (3, k, m), (m,)]),
        "one batched": (matmul, [(2, n, k), (k, m), (m, b)]),
        "terms": (with_terms(matmul), [(n, k), (k, n), (n,), (k,), (n,)]),
        "batched terms": (with_terms(matmul), [(n, k), (k, n), (n, b), (2, k), ()]),
        "shift": (lambda U, v: matmul(U, U.T, v, diagonal=0.5), [(n, k), (n, b)]),
        "linear": (
            lambda x, A, B, bias, scale, add: linear(x, A, B, bias, scale=scale, add=add),
            [(2, b, m), (n, k), (k, m), (n,), (), (2, b, n)],
        ),
        "row": (
            lambda x, A, B, bias: linear(x, A, B, bias, scale=0.5),
            [(m,), (n, k), (k, m), (n,)],
        ),
        "stack": (
            lambda x, A, B, bias, scale, add: linear(
                x, A, B, bias, scale=scale, add=add, index=index
            ),
            [(b, 2, m), (3, n, k), (3, k, m), (n,), (3,), (b, 2, n)],
        ),
        "stack, one scale": (
            lambda x, A, B, scale: linear(x, A, B, scale=scale, index=index),
            [(b, m), (3, n, k), (3, k, m), ()],
        ),
        "list": (
            lambda x, A0, B0, A1, B1: linear(
                x, [A0, A1, None], [B0, B1, None], scale=[2.0, 0.5, 1.0], index=index
            ),
            [(b, m), (n, k), (k, m), (n, k + 1), (k + 1, m)],
        ),
    }


each_case = pytest.mark.parametrize("name", cases(None, None, "cpu"))


@each_case
def test_first_and_second_derivatives(device, name):
    function, shapes = cases(lowrank.matmul, lowrank.linear, device)[name]
    inputs = randn(*shapes, device=device, dtype=torch.float64, grad=True)
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("b", [7, 300])
def test_gradients_match_float64_together_and_alone(device, name, dtype, b):
    sizes = {"n": 72, "k": 16, "m": 136, "b": b}
    function, shapes = cases(lowrank.matmul, lowrank.linear, device, **sizes)[name]
    plain, _ = cases(plain_matmul, plain_linear, device, **sizes)[name]
    inputs = [(part / 4).requires_grad_() for part in randn(*shapes, device=device, dtype=dtype)]
    y = function(*inputs)
    weights = torch.randn_like(y) + 0.5
    expected = torch.autograd.grad(plain(*wide(inputs)), inputs, weights.double())
    together = torch.autograd.grad(y, inputs, weights)
    for i, leaf in enumerate(inputs):
        only = [part if part is leaf else part.detach() for part in inputs]
        (alone,) = torch.autograd.grad(function(*only), leaf, weights)
        # One number has no larger neighbour to be measured against.
        tolerance = (
            torch.finfo(dtype).eps * (8 if dtype in HALVES else 64) * (8 if leaf.numel() < 4 else 1)
        )
        for gradient in (together[i], alone):
            assert gradient.dtype == dtype
            assert_near(gradient, expected[i].double(), tolerance)


@pytest.mark.parametrize("rows", [1, 8, 4096])
def test_float16_gradients_survive_a_large_b_x(device, rows):
    A = torch.full((2, 1), 2.0**-10, device=device, dtype=torch.float16, requires_grad=True)
    y = lowrank.linear(A.new_full((rows, 1024), 16), A, A.new_full((1, 1024), 16))
    y.backward(torch.full_like(y, 2.0**-10 / rows))
    assert A.grad.tolist() == [[256], [256]]


def test_only_needed_gradients_are_computed_and_v_s_is_our_op(device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    seen = []
    A, B, v = ones(device)
    y = lowrank.matmul(A, B, v.requires_grad_())
    weights = torch.ones_like(y)
    with Record():
        torch.autograd.grad(y, v, weights)
    assert [name for name in seen if "transpose" not in name] == ["lowrank::product"]


def test_torch_func(device):
    A, B, v = ones(device, torch.float64)
    f = lowrank.matmul
    assert torch.func.jacrev(f, 2)(A, B, v).unique().tolist() == [2]
    assert torch.func.jvp(lambda v: f(A, B, v), (v,), (v,))[1].tolist() == [16] * 4
    with forward_ad.dual_level():
        assert (
            forward_ad.unpack_dual(f(A, B, forward_ad.make_dual(v, v))).tangent.tolist() == [16] * 4
        )
    As, vs = randn((3, 4, 2), (3, 8), device=device, dtype=torch.float64)
    for transform in (
        lambda f: torch.vmap(f, (None, None, 0))(A, B, vs),
        lambda f: torch.vmap(f, (0, None, None))(As, B, v),
        lambda f: torch.vmap(torch.func.grad(lambda A, v: f(A, B, v).sin().sum()), (None, 0))(
            A, vs
        ),
        lambda f: torch.func.hessian(lambda v: f(A, B, v).sin().sum())(v),
        lambda f: torch.func.functionalize(f)(A, B, v),
    ):
        torch.testing.assert_close(transform(f), transform(plain_matmul))
        torch.testing.assert_close(
            transform(lambda *x: torch.ops.lowrank.matmul(*x, None, None, None)),
            transform(plain_matmul),
        )


def test_vmap_over_an_index(device):
    A, B, x = randn((2, 4, 3), (2, 3, 8), (5, 8), device=device)
    index = torch.tensor([0, 1, -1, 1, 0], device=device)
    mapped = torch.vmap(lambda x, i: lowrank.linear(x, A, B, index=i))(x, index)
    torch.testing.assert_close(mapped, plain_linear(x, A, B, index=index))


@each_case
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_autocast(device, name, half):
    function, shapes = cases(lowrank.matmul, lowrank.linear, device, 24, 8, 40, 5)[name]
    inputs = randn(*shapes, device=device, grad=True)
    with torch.autocast(device, dtype=half):
        y = function(*inputs)
        assert function(*wide(inputs)).dtype == torch.float64
    exact = function(*inputs)
    assert y.dtype == half
    assert_near(y, exact, 0.03)
    pairs = zip(
        *(torch.autograd.grad(z.float().square().sum() / 1e4, inputs) for z in (y, exact)),
        strict=True,
    )
    for gradient, expected in pairs:
        assert gradient.dtype == torch.float32
        assert_near(gradient, expected, 0.1)


def test_out_turns_autocast_off(device):
    A, B, v = ones(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert lowrank.matmul(A, B, v + 2**-12, out=v.new_empty(4)).tolist() == [16 + 2**-8] * 4


def test_out_bumps_the_version(device):
    A, B, v = ones(device)
    out = v.new_ones(4)
    loss = (out * v.new_ones(4).requires_grad_()).sum()
    lowrank.matmul(A, B, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_changed_factor_is_noticed_but_add_may_change(device):
    A, B, v = ones(device)
    add = v.new_ones(4)
    first, second = (lowrank.linear(v.requires_grad_(), A, B, add=add) for _ in range(2))
    add += 1
    first.sum().backward()
    assert v.grad.tolist() == [8] * 8
    A += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_inference_mode(device):
    A, B, v = ones(device, grad=True)
    with torch.inference_mode():
        y = lowrank.matmul(A, B, v)
        lowrank.linear(v, A, B, add=y, out=y)
    assert y.is_inference() and y.tolist() == [32] * 4
    with pytest.raises(RuntimeError, match="InferenceMode"), torch.no_grad():
        lowrank.matmul(A, B, v, out=y)
