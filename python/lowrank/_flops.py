"""Tells torch.utils.flop_counter what a product costs.

That module imports Triton, which takes far longer than all of lowrank, and a counter copies the
formulas when it is made. So the formula is registered when someone else imports the module.
"""

import importlib.machinery
import math
import sys
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"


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


def _register(counter: ModuleType) -> None:
    counter.register_flop_formula(torch.ops.lowrank.product)(_product_flops)
    counter.register_flop_formula(torch.ops.lowrank.layer)(_layer_flops)
    counter.register_flop_formula(torch.ops.lowrank.linear_backward)(_backward_flops)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def register_flop_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _Finder())
