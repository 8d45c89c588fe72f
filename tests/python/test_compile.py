"""Tracing: torch.compile, export, fx, opcheck, subclasses and modes."""

import lowrank
import pytest
import torch
from support import assert_near, needs_gpu, ones, plain_linear, randn
from torch._dynamo.testing import CompileCounterWithBackend

ops = torch.ops.lowrank


def everything(x, A, B, ups, downs, index):
    y = lowrank.linear(
        x, A, B, A[:, 0], scale=0.5, add=lowrank.matmul(A, B, x.T, middle=B[:, 0], diagonal=2.0).T
    )
    y = lowrank.linear(x, ups, downs, index=index, add=y, scale=ups[:, 0, 0])
    y = lowrank.linear(x, [A, None], [B, None], index=index, add=y, scale=[2.0, 1.0])
    return y + lowrank.matmul(A, B, x[0])


def inputs_of_everything(device, rows=5, grad=True):
    tensors = randn((rows, 24), (24, 8), (8, 24), (2, 24, 8), (2, 8, 24), device=device, grad=grad)
    return [*tensors, torch.arange(rows, device=device) % 3 - 1]


def assert_same_as_eager(compiled, inputs):
    results = [function(*inputs) for function in (compiled, everything)]
    assert results[0].stride() == results[1].stride()
    assert_near(*results, 1e-5)
    for got, expected in zip(
        *(torch.autograd.grad(y.sum(), inputs[:-1]) for y in results), strict=True
    ):
        assert_near(got, expected, 1e-5)


def test_fullgraph_forward_and_backward(device):
    compiled = torch.compile(everything, fullgraph=True)
    inputs = inputs_of_everything(device)
    assert_same_as_eager(compiled, [*inputs[:-1], torch.full_like(inputs[-1], -1)])
    assert_same_as_eager(compiled, inputs)


def test_dynamic_batch_compiles_once_and_transposed_x_works(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 3, 17, 300):
        inputs = inputs_of_everything(device, rows)
        assert_same_as_eager(compiled, inputs)
    assert counter.frame_count == 1
    inputs[0] = inputs[0].detach().T.contiguous().T.requires_grad_()
    assert_same_as_eager(compiled, inputs)


@needs_gpu
def test_reduce_overhead():
    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = inputs_of_everything("cuda", grad=False)
        assert_near(compiled(*inputs), everything(*inputs), 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_out_and_autocast(device, mode):
    def update(y, x, A, B):
        lowrank.linear(x, A, B, add=y, out=y)
        with torch.autocast(device, dtype=torch.bfloat16):
            return lowrank.matmul(A, B, x)

    A, B, v = ones(device)
    with mode():
        y = v.new_ones(4)
        low = torch.compile(update, fullgraph=True, backend="aot_eager")(y, v, A, B)
    assert (y.tolist(), low.tolist(), low.dtype) == ([17] * 4, [16] * 4, torch.bfloat16)


@pytest.mark.parametrize("empty", range(4))
def test_compiled_empty(device, empty):
    n, k, m, b = (0 if i == empty else size for i, size in enumerate((4, 2, 8, 3)))
    A, B, v = randn((n, k), (k, m), (m, b), device=device, grad=True)
    y = torch.compile(lowrank.matmul, fullgraph=True, backend="aot_eager")(A, B, v)
    y.sum().backward()
    assert torch.equal(y, A.new_zeros(n, b)) and torch.equal(A.grad, torch.zeros_like(A))


def test_compiled_vmap(device):
    A, B, vs = randn((4, 2), (2, 8), (3, 8), device=device)
    mapped = torch.compile(
        torch.vmap(lambda v: lowrank.matmul(A, B, v)), fullgraph=True, backend="aot_eager"
    )
    assert_near(mapped(vs), plain_linear(vs, A, B), 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, A, B, ups, downs, index):
            return everything(x, A, B, ups, downs, index)

    rows = torch.export.Dim("rows")
    shapes = [{0: rows}, None, None, None, None, {0: rows}]
    inputs = tuple(inputs_of_everything(device, grad=False))
    program = torch.export.export(Model(), inputs, dynamic_shapes=shapes, strict=strict)
    assert "lowrank.linear" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = inputs_of_everything(device, 9, grad=False)
    for version in (torch.export.load(tmp_path / "model.pt2"), program.run_decompositions()):
        assert_near(version.module()(*inputs), everything(*inputs), 1e-5)


def test_opcheck_of_every_op(device):
    x, A, B, ups, downs, index = inputs_of_everything(device)
    v, middle, bias, scales, add = randn(
        (24,), (8,), (24,), (2,), (5, 24), device=device, grad=True
    )
    (W,) = randn((24, 24), device=device, grad=True)
    four = lowrank.Weight4bit.quantize(W)
    ranks, idle = torch.tensor([8, 0], dtype=torch.int32, device=device), torch.tensor(False)
    slots = [ups.detach()[:, None]], [downs.detach()[:, None]], index, ranks[None], idle
    samples = {
        "matmul": [(A, B, v, middle, bias, None), (ups, B, x.detach().T, None, None, 0.5)],
        "linear": [
            (x, A, B, bias, 0.5, None, add, None),
            (x, A, B, bias, 0.5, None, add, None, W, 0.0),
            (x, ups, downs, None, 1.0, scales, None, index),
            (
                x,
                ups,
                downs,
                None,
                1.0,
                None,
                None,
                index,
                four.codes,
                0.0,
                ranks,
                *four._codebook(),
            ),
        ],
        "linear_list": [(x, [A], [B], [1], 2, bias, [1.0, 2.0], None, add, index, W)],
        "packed_linear": [(None, x, [ups, ups], [downs, downs], None, 1.0, scales, None, index)],
        "summed_linear": [(W, x, [A, A[:, :3]], [B, B[:3]], bias, [0.5, 2.0], add)],
        "bottleneck": [(x, A, B, bias, "gelu", 0.5, middle, middle, 1e-3, add)],
        "dequantize": [(four.codes, torch.bfloat16, *four._codebook())],
        "slot_linear": [(x.detach(), W.detach(), bias.detach(), *slots)],
        "slot_add": [(add.detach(), x.detach(), *slots)],
        "matmul_to_float": [(x.detach().half(), W.detach().half())],
        "dropout_mask": [(index[0], [3, 5], 0.5)],
        "squared_row_norms": [(x.detach(), add.detach(), W.detach(), 0.5)],
        "product": [
            ([A], [B], v, middle, None, None, None, None, None, [1.0], None, False, keep)
            for keep in (False, True)
        ]
        + [([A], [B], x, *[None] * 6, [0.5], None, True, True, W, index[0], 0.25)],
    }
    # Only stored programs name the `layer` ops, and test_stored.py opens those.
    checked = {"linear_backward", "contract_to_float16", "layer"}
    checked |= {f"layer_linear{kind}{out}" for kind in ("", "_list") for out in ("", "_out")}
    if device == "cuda":  # The ops without a kernel for other devices.
        dy, up, down = (own.detach().bfloat16() for own in (x, A, B))
        samples["linear_backward"] = [
            (dy, up, down, dy, dy @ down.T, None, None, None, None, 0.5, 0.0, [True] * 3)
        ]
        samples["contract_to_float16"] = [
            (dy.half(), dy.float()[:, :3], flip) for flip in (False, True)
        ]
    for name, calls in samples.items():
        for arguments in calls:
            torch.library.opcheck(getattr(ops, name).default, arguments)
            checked.add(name)
            if hasattr(ops, f"{name}_out"):
                detached = torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.Tensor.detach, arguments
                )
                op = getattr(ops, f"{name}_out").default
                place = [own.name for own in op._schema.arguments].index("out")
                out = getattr(ops, name)(*detached)
                torch.library.opcheck(op, (*detached[:place], out, *detached[place:]))
                checked.add(f"{name}_out")
    registered = {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("lowrank::")
    }
    assert registered == {f"lowrank::{name}" for name in checked}


def test_fx_subclasses_and_modes(device):
    class Tagged(torch.Tensor):
        pass

    A, B, v = ones(device)
    traced = torch.fx.symbolic_trace(
        lambda A, B, v: lowrank.matmul(A, B, v) + lowrank.linear(v, A, B)
    )
    assert traced(A, B, v).tolist() == [32] * 4
    tagged = lowrank.matmul(A, B, v.as_subclass(Tagged))
    assert type(tagged) is Tagged and tagged.tolist() == [16] * 4
    with torch.device(device):
        assert lowrank.matmul(A, B, v, out=torch.empty(4)).tolist() == [16] * 4
        with pytest.raises(RuntimeError, match="overlaps v"):
            lowrank.matmul(B.T, B, v, out=v)
