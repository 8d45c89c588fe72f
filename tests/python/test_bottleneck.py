"""lowrank.bottleneck. test_differential.py has its random calls."""

import functools

import lowrank
import pytest
import torch
from support import (
    HALVES,
    assert_near,
    each_dtype,
    eager_or_replayed,
    kernel_of,
    needs_gpu,
    needs_hopper,
    plain_bottleneck,
    randn,
    wide,
)

ACTIVATIONS = [None, "relu", "gelu", "silu", "tanh", "sigmoid"]


def operands(device, rows=3, n=24, k=8, m=16, **options):
    names = ("x", "A", "B", "bias", "inner_bias", "norm_weight", "add")
    shapes = ((rows, m), (n, k), (k, m), (n,), (k,), (k,), (rows, n))
    return dict(zip(names, randn(*shapes, device=device, **options), strict=True))


def exact(given, **options):
    return plain_bottleneck(**{name: wide(own) for name, own in given.items()}, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives(device, activation):
    given = operands(device, 2, 3, 2, 4, dtype=torch.float64, grad=True)

    def call(*values):
        return lowrank.bottleneck(
            **dict(zip(given, values, strict=True)), activation=activation, inner_scale=0.5, eps=0.1
        )

    assert torch.autograd.gradcheck(call, list(given.values()), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, list(given.values()))


@each_dtype
@pytest.mark.parametrize("rows", [1, 64, 65, 1100])
@pytest.mark.parametrize("k", [8, 409])
def test_the_step_sees_the_whole_sum(device, dtype, rows, k):
    """The two halves of each sum cancel, but for the bias."""
    given = operands(device, rows, 24, k, 1024, dtype=dtype)
    x, B = given["x"].sign(), given["B"].sign()
    given |= {"x": torch.cat([x, -x], 1), "B": torch.cat([B, B], 1)}
    assert_near(
        lowrank.bottleneck(**given, activation="silu"), exact(given, activation="silu"), 0.02
    )


@pytest.mark.parametrize("rows", [1, 40, 1100])
@pytest.mark.parametrize("k", [8, 104])
def test_float16_has_float32s_range_between_the_factors(device, rows, k):
    x, B, A = (torch.full(s, 16.0, device=device).half() for s in [(rows, 1024), (k, 1024), (8, k)])
    assert (lowrank.bottleneck(x, A / 2**18, B, activation="relu") == 16 * k).all()
    assert (lowrank.bottleneck(x, A, B, norm_weight=A[0]) == 256 * k).all()


@pytest.mark.parametrize("k", [1024, 1025, 5000])
def test_ranks_around_what_a_block_of_the_steps_own_launch_holds(device, k):
    given = operands(device, 70, 8, k, 8, dtype=torch.bfloat16)
    assert_near(
        lowrank.bottleneck(**given, activation="gelu"), exact(given, activation="gelu"), 0.02
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_compile_export_and_vmap(device, dtype):
    given = operands(device, grad=True)
    call = functools.partial(lowrank.bottleneck, activation="silu", inner_scale=0.5)
    y = call(**given)
    with torch.autocast(device, dtype):
        narrow = call(**given)
    assert narrow.dtype == dtype
    assert_near(narrow, y, 0.03)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)(**given)
    gradients = [torch.autograd.grad(own.sum(), list(given.values())) for own in (compiled, y)]
    torch.testing.assert_close((compiled, gradients[0]), (y, gradients[1]))

    class Model(torch.nn.Module):
        def forward(self, given):
            return call(**given)

    torch.testing.assert_close(torch.export.export(Model(), (given,)).module()(given), y)
    x, add = given.pop("x"), given.pop("add")
    assert_near(torch.vmap(lambda x, add: call(x, add=add, **given))(x, add), y, 1e-5)


def test_out_may_be_add(device):
    given = operands(device)
    wanted = lowrank.bottleneck(**given, activation="tanh")
    assert lowrank.bottleneck(**given, activation="tanh", out=given["add"]) is given["add"]
    assert torch.equal(given["add"], wanted)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"activation": "swish"}, ValueError, "'sigmoid', but got 'swish'"),
        ({"activation": torch.relu}, TypeError, "activation to be None or a name"),
        ({"inner_scale": torch.ones(())}, TypeError, "inner_scale to be a number"),
        ({"inner_bias": torch.ones(3)}, RuntimeError, r"inner_bias of shape \(8,\)"),
        ({"norm_weight": torch.ones(8).double()}, RuntimeError, "norm_weight of dtype"),
        ({"norm_weight": 1.0}, TypeError, "norm_weight to be a Tensor"),
        ({"eps": -1}, ValueError, "eps to be at least 0"),
    ],
)
def test_errors(change, error, words):
    with pytest.raises(error, match=words):
        lowrank.bottleneck(**operands("cpu") | change)


@needs_gpu
def test_a_graph_has_the_bits_of_an_eager_call():
    given = operands("cuda", 8, 1024, 320, 1024, dtype=torch.bfloat16)
    call = functools.partial(lowrank.bottleneck, **given, activation="silu")
    assert torch.equal(eager_or_replayed(call, True), call())


@needs_hopper
@pytest.mark.parametrize("rows", [1, 8, 32, 64])
def test_up_to_64_rows_are_our_kernels(rows):
    given = operands("cuda", rows, 10240, 320, 10240, dtype=torch.bfloat16)
    lowrank._extension.extension.record_routes(True)
    lowrank.bottleneck(given["x"], given["A"], given["B"], activation="silu")
    (plan,) = lowrank._extension.extension.record_routes(False)
    assert kernel_of(plan) in ("warp-shuffle", "tensor-core", "wide")
