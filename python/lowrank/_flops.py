"""Tells torch.utils.flop_counter what a product costs."""

import math
from types import ModuleType
from typing import Any

import torch


def _by_name(op: Any, shapes: tuple[Any, ...]) -> dict[str, Any]:
    """The last arguments are missing if they have their defaults."""
    return dict(zip((own.name for own in op.default._schema.arguments), shapes, strict=False))


def _product_flops(*shapes: Any, out_shape: Any) -> int:
    """As the linear layers would count. With an index, the largest rank counts."""
    given = _by_name(torch.ops.lowrank.product, shapes)
    A, B, x, weight = given["A"], given["B"], given["x"], given.get("weight")
    if not given["rows"] and len(x) > 1:
        columns = math.prod(torch.broadcast_shapes(B[0][:-2], x[:-2])) * x[-1]
        return 2 * B[0][-2] * (columns * B[0][-1] + math.prod(out_shape[0]))
    each = [down[-2] * (down[-1] + up[-2]) for up, down in zip(A, B, strict=True)]
    base = 0 if weight is None else math.prod(given.get("format", ())[:2] or weight)
    return 2 * math.prod(x[:-1]) * (base + (sum(each) if given.get("packed") else max(each)))


def _backward_flops(*shapes: Any, out_shape: Any) -> int:
    """A factor that the backward pass does not read has lost its long dimension."""
    given = _by_name(torch.ops.lowrank.linear_backward, shapes)
    dy, A, B, x, weight = (given[name] for name in ("gradient", "A", "B", "x", "weight"))
    for_x, for_a, for_b = given["needed"]
    n, m = dy[-1], x[-1] if for_b else B[-1]
    adapter = A[-1] * (n * (for_a + (for_x or for_b)) + m * (for_x + for_b))
    return 2 * math.prod(dy[:-1]) * (adapter + (n * m if for_x and weight is not None else 0))


def _matmul_flops(left: Any, right: Any, *, out_shape: Any) -> int:
    return 2 * math.prod(out_shape) * left[-1]


def _contraction_flops(vectors: Any, ranks: Any, flip: bool, *, out_shape: Any) -> int:
    return 2 * math.prod(vectors) * ranks[-1]


def register_flop_formulas(counter: ModuleType) -> None:
    counter.register_flop_formula(torch.ops.lowrank.product)(_product_flops)
    counter.register_flop_formula(torch.ops.lowrank.linear_backward)(_backward_flops)
    counter.register_flop_formula(torch.ops.lowrank.matmul_to_float)(_matmul_flops)
    counter.register_flop_formula(torch.ops.lowrank.contract_to_float16)(_contraction_flops)
