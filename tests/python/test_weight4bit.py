"""Weight4bit, against bitsandbytes and the format's own words."""

import dataclasses
import pickle

import bitsandbytes as bnb
import lowrank
import pytest
import torch
from support import (
    HALVES,
    assert_near,
    assert_within_bound,
    each_dtype,
    eager_or_replayed,
    kernel_of,
    needs_gpu,
    needs_hopper,
    plain_linear,
    plain_values,
    randn,
    saved_bytes,
)
from torch.utils.flop_counter import FlopCounterMode


def params4bit(device, n=24, m=128, dtype=torch.bfloat16, **options):
    return bnb.nn.Params4bit(torch.randn(n, m, dtype=dtype), False, **options).to(device)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("block", [32, 64, 4096])
@pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32], ids=str)
def test_bitsandbytes_own_bytes(device, kind, block, nested, storage):
    """A block spans rows, and the last one is not whole."""
    options = {"blocksize": block, "compress_statistics": nested, "quant_storage": storage}
    params = params4bit(device, 200, 96, torch.float32, quant_type=kind, **options)
    weight = lowrank.Weight4bit.from_bitsandbytes(params)
    assert weight.codes.data_ptr() == params.data_ptr() and weight.shape == (200, 96)
    theirs = bnb.functional.dequantize_4bit(params.data, params.quant_state)
    # Its FP4 kernel has a table of its own, with fewer digits.
    assert_near(weight.dequantize(), theirs, 1e-6 if kind == "nf4" else 1e-4)
    for rows in (1, 9, 200):
        x, A, B = randn((rows, 96), (200, 8), (8, 96), device=device, dtype=torch.bfloat16)
        with torch.autocast(device, torch.bfloat16):
            y = lowrank.linear(x, A, B, weight=weight)
        assert_within_bound(y, plain_linear, x, A, B, weight=theirs)


def test_an_offset_in_bfloat16(device):
    params = params4bit(device, quant_type="nf4")
    params.quant_state.offset = params.quant_state.offset.bfloat16()
    weight = lowrank.Weight4bit.from_bitsandbytes(params)
    assert_near(
        weight.dequantize(), bnb.functional.dequantize_4bit(params.data, params.quant_state), 0.01
    )
    assert torch.equal(weight.dequantize(torch.float64), plain_values(weight))


@each_dtype
@pytest.mark.parametrize("shape", [(64, 256), (7, 9), (300, 77), (0, 5)])
def test_quantize(device, dtype, shape):
    W = (
        torch.randn(shape, device=device).to(dtype)
        * torch.logspace(-1, 1, shape[0], device=device).to(dtype)[:, None]
    )
    weight = lowrank.Weight4bit.quantize(W)
    dense = weight.dequantize()
    assert (dense.shape, dense.dtype, dense.device) == (W.shape, dtype, W.device)
    assert (dense - W).double().norm() <= 0.11 * W.double().norm()
    assert weight.nbytes <= 0.52 * W.numel() + 1100
    assert torch.equal(pickle.loads(pickle.dumps(weight.to("cpu"))).dequantize(), dense.cpu())


def test_quantize_has_nf4s_table_and_keeps_zeros():
    weight = lowrank.Weight4bit.quantize(torch.zeros(3, 70))
    torch.testing.assert_close(weight.table, bnb.functional.get_4bit_type("nf4", "cpu"))
    assert not weight.dequantize().any()


def test_x_gets_a_gradient_and_no_dense_copy_is_kept(device):
    x, A, B = randn((3, 128), (24, 2), (2, 128), device=device, dtype=torch.float64, grad=True)
    weight = lowrank.Weight4bit.quantize(A.detach() @ B.detach())

    def call(x, A, B):
        return lowrank.linear(x, A, B, weight=weight)

    assert torch.autograd.gradcheck(call, (x, A, B), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, (x, A, B), fast_mode=True)
    assert saved_bytes(lambda: call(x, A, B), [x, A, B]) < weight.nbytes + 100
    with FlopCounterMode(display=False) as counter:
        call(x, A, B)
    assert counter.get_total_flops() == 2 * 3 * (24 * 128 + 2 * (24 + 128))


@pytest.mark.parametrize("strict", [False, True])
def test_compile_and_export(device, strict, tmp_path):
    x, A, B, W = randn((5, 64), (24, 2), (2, 64), (48, 64), device=device, grad=True)
    weight = lowrank.Weight4bit.quantize(W)

    class Model(torch.nn.Module):
        def forward(self, x, A, B, weight):
            return lowrank.packed_linear(x, [A, A], [B, B], weight=weight)

    y = Model()(x, A, B, weight)
    compiled = torch.compile(
        Model(), backend="inductor" if strict else "aot_eager", fullgraph=True
    )(x, A, B, weight)
    gradients = [torch.autograd.grad(own.sum(), (x, A, B)) for own in (compiled, y)]
    torch.testing.assert_close((compiled, gradients[0]), (y, gradients[1]))
    program = torch.export.export(Model(), (x, A, B, weight), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    for version in (torch.export.load(tmp_path / "model.pt2"), program.run_decompositions()):
        torch.testing.assert_close(version.module()(x, A, B, weight), y)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda own: {"codes": own.codes[1:]}, "weight.codes to be 1536 contiguous bytes"),
        (lambda own: {"table": own.table.half()}, "weight.table to be .*float32"),
        (lambda own: {"scales": own.scales[1:]}, r"weight.scales .* of shape \(48,\)"),
        (lambda own: {"group_scales": None}, "weight.group_scales .* but it is None"),
        (lambda own: {"offset": own.table}, "weight.offset to be a 0-d"),
        (lambda own: {"block_size": 48}, "weight.block_size to be a power of 2"),
        (lambda own: {"block_size": 4}, "weight.block_size to be a power of 2 from 8"),
        (lambda own: {"shape": (128, 24)}, r"weight of shape \(24, 128\)"),
    ],
)
def test_a_malformed_weight(device, change, words):
    x, A, B, W = randn((3, 128), (24, 2), (2, 128), (24, 128), device=device)
    weight, out = lowrank.Weight4bit.quantize(W), x.new_ones(3, 24)
    with pytest.raises(RuntimeError, match=words):
        lowrank.linear(x, A, B, weight=dataclasses.replace(weight, **change(weight)), out=out)
    assert (out == 1).all()


def test_what_is_no_weight():
    for given, error, words in [
        (torch.ones(3), ValueError, r"W \(n, m\)"),
        (torch.ones(2, 2, dtype=torch.int64), TypeError, "floating-point"),
        (torch.full((2, 2), torch.nan), ValueError, "finite"),
    ]:
        with pytest.raises(error, match=words):
            lowrank.Weight4bit.quantize(given)
    with pytest.raises(TypeError, match="this Tensor has no quant_state"):
        lowrank.Weight4bit.from_bitsandbytes(torch.ones(2, 2))
    with pytest.raises(ValueError, match="has no quant_state"):
        lowrank.Weight4bit.from_bitsandbytes(bnb.nn.Params4bit(torch.ones(2, 2)))
    params = params4bit("cpu")
    params.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match="repacked"):
        lowrank.Weight4bit.from_bitsandbytes(params)


@needs_hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("rows", [1, 8, 9, 64])
@pytest.mark.parametrize("pairs", [0, 4])
def test_up_to_64_rows_make_no_dense_copy(dtype, rows, pairs):
    weight = lowrank.Weight4bit.from_bitsandbytes(params4bit("cuda", 4096, 4160, quant_type="nf4"))
    stack = [pairs] if pairs else []
    x, A, B = randn(
        (rows, 4160), (*stack, 4096, 16), (*stack, 16, 4160), device="cuda", dtype=dtype
    )
    terms = {
        "weight": weight,
        "index": torch.arange(rows, device="cuda") % pairs if pairs else None,
    }
    assert kernel_of(lowrank.explain_linear(x, A, B, **terms)) == "layer"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = lowrank.linear(x, A, B / 64, **terms)
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 4
    assert_near(
        y,
        plain_linear(
            *(own.double() for own in (x, A, B / 64)), **terms | {"weight": plain_values(weight)}
        ),
        0.01,
    )


@needs_gpu
@pytest.mark.parametrize("rows", [3, 2000])
def test_a_graph_reads_codes_that_were_just_written(rows):
    x, A, B, W = randn(
        (rows, 512), (512, 8), (8, 512), (512, 512), device="cuda", dtype=torch.bfloat16
    )
    weight, other = lowrank.Weight4bit.quantize(W), lowrank.Weight4bit.quantize(-W.T)

    def call():
        for name in ("codes", "scales", "group_scales"):
            getattr(weight, name).zero_().add_(getattr(other, name))
        return lowrank.linear(x, A, B, weight=weight)

    assert torch.equal(eager_or_replayed(call, True), lowrank.linear(x, A, B, weight=other))


@needs_hopper
@pytest.mark.parametrize("tile_rows", [64, 72, 80, 88, 96, 104])
def test_each_way_for_warps_to_share_a_tile(tile_rows):
    n = tile_rows * torch.cuda.get_device_properties(0).multi_processor_count
    options = {"device": "cuda", "dtype": torch.bfloat16}
    W, A, B = randn((n, 2368), (n, 16), (16, 2368), **options)
    weight = lowrank.Weight4bit.quantize(W * torch.logspace(-1, 1, 2368, **options))
    for x in randn((8, 2368), (9, 2368), **options):
        assert kernel_of(lowrank.explain_linear(x, A, B, weight=weight)) == "layer"
        y = lowrank.linear(x, A, B, weight=weight)
        assert_within_bound(y, plain_linear, x, A, B, weight=weight.dequantize())
