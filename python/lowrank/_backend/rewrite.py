"""Finds two matrix products in a row in Dynamo's graph, and replaces them by one of our ops."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Functions, and methods by name.
_PRODUCTS = {
    operator.matmul,
    torch.matmul,
    torch.mm,
    torch.mv,
    torch.linalg.matmul,
    "matmul",
    "mm",
    "mv",
}
_LINEAR = torch.nn.functional.linear
_MULTIPLIES = {operator.mul, torch.mul, "mul"}
_ADDS = {operator.add, torch.add, "add"}
# What may stand between the nodes that become one. Anything else might write to an operand, or
# turn autocast or gradients on or off.
_HARMLESS = _PRODUCTS | _MULTIPLIES | _ADDS | {
    _LINEAR, getattr, operator.getitem, operator.sub, operator.neg,
    operator.truediv, torch.t, torch.transpose, torch.ops.aten.numpy_T, torch.ops.aten.mT,
    "t", "transpose", "size", "item", "to", "view", "reshape",
}  # fmt: skip


@dataclass
class _Product:
    """``left @ right + bias``, where F.linear has ``right`` transposed."""

    left: Node
    right: Node
    transposed: bool = False
    bias: Node | None = None


@dataclass
class _Match:
    nodes: list[Node]  # In order. Each but the last is used only by the next.
    x: Node
    up: _Product
    down: _Product
    rows: bool  # (x @ B.T) @ A.T, not A @ (B @ x).
    scale: Any = 1.0
    add: Node | None = None
    base: _Product | None = None  # If `add` is only F.linear of the same x.


def _value(node: Any) -> Any:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if type(value) is FakeTensor and value.layout == torch.strided else None


def _calls(node: Node, targets: set[Any]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def _product(node: Any) -> _Product | None:
    if _value(node) is None:
        return None
    operands: list[Any] = list(node.args)
    if _calls(node, {_LINEAR}):
        operands += [node.kwargs.get(name) for name in ("input", "weight", "bias")[len(operands) :]]
        product = _Product(operands[0], operands[1], True, operands[2])
    elif _calls(node, _PRODUCTS) and len(operands) == 2 and not node.kwargs:
        product = _Product(*operands)
    else:
        return None
    return (
        product if _value(product.left) is not None and _value(product.right) is not None else None
    )


def _may_join(earlier: Node, later: Node) -> bool:
    """Whether the work of `earlier` can wait until `later`, its only use."""
    if list(earlier.users) != [later] or [*later.args, *later.kwargs.values()].count(earlier) != 1:
        return False
    node = earlier.next
    while node is not later:
        reads_only = node.op in ("placeholder", "get_attr") or _calls(node, _HARMLESS)
        if not reads_only or "out" in node.kwargs:
            return False
        node = node.next
    return True


def _match(node: Node) -> _Match | None:
    up = _product(node)
    if up is None:
        return None
    for inner, rows in ((up.right, False), (up.left, True)):
        down = _product(inner)
        if down is None or down.bias is not None or not _may_join(inner, node):
            continue
        if not rows and (up.transposed or down.transposed):
            continue
        A, B, x = (up.right, down.right, down.left) if rows else (up.left, down.left, down.right)
        bias = _value(up.bias)
        fits_bias = up.bias is None or (
            bias is not None
            and bias.dim() == 1
            and _same_sizes(bias.shape, _value(node).shape[-1:])
        )
        if _value(A).dim() == 2 and _value(B).dim() == 2 and fits_bias:
            return _Match([inner, node], x, up, down, rows)
    return None


def _same_sizes(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _is_like(value: Tensor, result: Tensor) -> bool:
    return (
        value.dtype == result.dtype
        and value.device == result.device
        and _same_sizes(value.shape, result.shape)
    )


def _following(match: _Match, targets: set[Any]) -> tuple[Node, Any] | None:
    """The one use of the match, if it is such an op and keeps the layout, and its other operand."""
    last = match.nodes[-1]
    user = next(iter(last.users), None)
    if user is None or not _calls(user, targets) or len(user.args) != 2 or user.kwargs:
        return None
    value = _value(user)
    if (
        value is None
        or not _may_join(last, user)
        or not _is_like(value, _value(last))
        or not value.is_contiguous()
    ):
        return None
    return user, user.args[1] if user.args[0] is last else user.args[0]


def _absorb_scale_and_add(match: _Match) -> None:
    # Our scale leaves the bias out.
    if match.up.bias is None and (found := _following(match, _MULTIPLIES)):
        user, scale = found
        if isinstance(scale, int | float) or (
            _value(scale) is not None and _value(scale).dim() == 0
        ):
            match.nodes.append(user)
            match.scale = scale
    if found := _following(match, _ADDS):
        user, add = found
        if _value(add) is not None and _is_like(_value(add), _value(user)):
            match.nodes.append(user)
            match.add = add


def _absorb_base(match: _Match) -> None:
    base = _product(match.add)
    if base is None or match.add is None or not match.rows or base.left is not match.x:
        return
    weight, bias = _value(base.right), _value(base.bias)
    fits_bias = base.bias is None or (
        match.up.bias is None and bias is not None and _same_sizes(bias.shape, weight.shape[:1])
    )
    if weight.dim() == 2 and fits_bias and _may_join(match.add, match.nodes[-1]):
        match.base = base


def _operands(match: _Match) -> tuple[Tensor, Tensor, Tensor]:
    """The values of A, B and v as matmul would get them, after any autocast."""
    x = _value(match.x)
    if match.rows:
        A, B = (
            _value(p.right) if p.transposed else _value(p.right).mT for p in (match.up, match.down)
        )
        x = x if x.dim() == 1 else x.mT
    else:
        A, B = _value(match.up.left), _value(match.down.left)
    dtype = _value(match.nodes[1]).dtype
    return A.to(dtype), B.to(dtype), x.to(dtype)


def _replace(graph: torch.fx.Graph, match: _Match) -> None:
    last = match.nodes[-1]
    with graph.inserting_before(last):

        def weight_of(product: _Product) -> Node:
            return product.right if product.transposed else graph.call_method("t", (product.right,))

        if match.rows:
            A, B = weight_of(match.up), weight_of(match.down)
        else:
            A, B = match.up.left, match.down.left
        if match.rows or len(match.nodes) > 2:
            number, scales = (
                (1.0, match.scale) if isinstance(match.scale, Node) else (float(match.scale), None)
            )
            base, bias = match.base, match.up.bias
            terms: tuple[Any, ...] = (bias, number, scales, match.add, None)
            if base is not None:
                terms = (base.bias or bias, number, scales, None, None, weight_of(base))
            fused = graph.call_function(torch.ops.lowrank.linear.default, (match.x, A, B, *terms))
        else:
            fused = graph.call_function(
                torch.ops.lowrank.matmul.default, (A, B, match.x, None, None, None)
            )
    fused.meta.update(last.meta)
    last.replace_all_uses_with(fused)
    for node in reversed(match.nodes):
        graph.erase_node(node)
    if match.base is not None and match.add is not None:
        graph.erase_node(match.add)


def rewrite_products(module: GraphModule, wanted: Callable[[Tensor, Tensor, Tensor], bool]) -> None:
    """Replaces each product for which ``wanted(A, B, v)``, with its scale, add and base layer."""
    for node in list(module.graph.nodes):
        match = None if node._erased else _match(node)
        if match is None:
            continue
        inner, result = (_value(part) for part in match.nodes)
        if (
            inner.dtype != result.dtype
            or not result.is_contiguous()
            or not wanted(*_operands(match))
        ):
            continue
        # For one vector, a column and a row are the same.
        if match.rows or _value(match.x).dim() == 1:
            _absorb_scale_and_add(match)
            _absorb_base(match)
        _replace(module.graph, match)
    module.recompile()
