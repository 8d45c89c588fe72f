"""Tells torch.utils.flop_counter what a product costs."""

import math
from types import ModuleType
from typing import Any

import torch


def _product_flops(A: Any, B: Any, x: Any, *others: Any, out_shape: Any) -> int:
    """As two F.linear count. The arguments are shapes. With an index, the largest rank counts."""
    rows = others[-2]
    rank = max(down[-2] for down in B)
    columns = not rows and len(x) > 1
    vectors = math.prod(x[:-1])
    if columns:
        vectors = math.prod(torch.broadcast_shapes(B[0][:-2], x[:-2])) * x[-1]
    return 2 * rank * (vectors * B[0][-1] + math.prod(out_shape[0]))


def _layer_flops(A: Any, B: Any, x: Any, weight: Any, *others: Any, out_shape: Any) -> int:
    packed = others[-2]
    each = [down[-2] * (down[-1] + up[-2]) for up, down in zip(A, B, strict=True)]
    base = 0 if weight is None else math.prod(weight)
    return 2 * math.prod(x[:-1]) * (base + (sum(each) if packed else max(each)))


def _backward_flops(
    dy: Any, A: Any, B: Any, x: Any, t: Any, weight: Any, *others: Any, out_shape: Any
) -> int:
    """A factor that the backward pass does not read has lost its long dimension."""
    for_x, for_a, for_b = others[-1]
    n, m = dy[-1], x[-1] if for_b else B[-1]
    thin = A[-1] * (n * (for_a + (for_x or for_b)) + m * (for_x + for_b))
    return 2 * math.prod(dy[:-1]) * (thin + (n * m if for_x and weight is not None else 0))


def _matmul_flops(left: Any, right: Any, *, out_shape: Any) -> int:
    return 2 * math.prod(out_shape) * left[-1]


def register_flop_formulas(counter: ModuleType) -> None:
    counter.register_flop_formula(torch.ops.lowrank.product)(_product_flops)
    counter.register_flop_formula(torch.ops.lowrank.layer)(_layer_flops)
    counter.register_flop_formula(torch.ops.lowrank.linear_backward)(_backward_flops)
    counter.register_flop_formula(torch.ops.lowrank.matmul_to_float)(_matmul_flops)
