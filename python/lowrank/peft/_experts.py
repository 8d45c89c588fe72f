"""Adapters on stacks of experts, as PEFT's ``target_parameters`` makes them.

PEFT adds each adapter to the whole stack at every call. Here the stack is left as it is, and each
row gets its own expert's product. The outermost wrapper of a module passes all of its adapters
past the inner wrappers, to an implementation of the experts that is registered with transformers.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from .._functional import linear
from ._bases import HALVES
from ._plain import NOT_PLAIN, is_hooked, is_plain_call, is_plain_linear, is_plain_tensor, unpatched
from ._reasons import note_reason

try:
    from transformers.integrations import moe
except ImportError:  # Before version 5, experts are linear layers.
    moe = None

__all__ = ["FusedWrapper", "ParamWrapper", "choose_implementation", "reason_to_skip"]

_NAME = "lowrank"
_DTYPES = (*HALVES, torch.float32, torch.float64)
# By the name of a stack: for each adapter, two stacks whose product is added to it, and a scale.
Deltas: TypeAlias = dict[str, list[tuple[Tensor, Tensor, float]]]


class _OwnConfig:
    """The model's config as one module of experts sees it, with our implementation."""

    _experts_implementation = _NAME

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


def choose_implementation(wrapper: Any, ours: bool) -> None:
    experts = wrapper.get_base_layer()
    config = vars(experts).get("config")
    if config is not None and ours != isinstance(config, _OwnConfig):
        experts.config = _OwnConfig(config) if ours else config.shared


def _is_llama4(experts: Any) -> bool:
    """Its experts have no choice of implementation. Each gets every row, weighted by the router."""
    kind = type(experts)
    return kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")


def _stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def reason_to_skip(wrapper: Any) -> str | None:
    experts = wrapper.get_base_layer()
    # The decorator of transformers' experts gives their class a forward that chooses.
    chosen = getattr(type(experts).forward, "__closure__", None) or ()
    is_known = moe is not None and any(
        own.cell_contents is moe.ALL_EXPERTS_FUNCTIONS for own in chosen
    )
    if not (is_known or _is_llama4(experts)) or wrapper.parameter_name not in _stack_names(experts):
        name = f"{type(experts).__name__}.{wrapper.parameter_name}"
        return f"{name} is not a stack of transformers' experts"
    return _obstacle_in_stacks(experts)


def _obstacle_in_stacks(experts: Any) -> str | None:
    stacks = [getattr(experts, name) for name in _stack_names(experts)]
    if not all(
        [is_plain_tensor(own) and own.dtype in _DTYPES and own.dim() == 3 for own in stacks]
    ):
        return "its experts are quantized or sharded"
    return None


def _deltas_of(outermost: Any) -> tuple[Any, Deltas] | str:
    """The experts and their adapters, or why PEFT's own code must run."""
    deltas: Deltas = {}
    module: Any = outermost
    while isinstance(module, ParamWrapper):
        if not isinstance(module, FusedWrapper) or (
            module is not outermost and is_hooked(module.__dict__)
        ):
            return "an inner wrapper has hooks, or is PEFT's own"
        if module.merged:
            return "its adapters are merged"
        count = module.num_experts
        for name in [] if module.disable_adapters else module.active_adapters:
            if name not in module.lora_A:
                continue
            down, up = module.lora_A[name], module.lora_B[name]
            if (
                not (is_plain_linear(down) and is_plain_linear(up))
                or down.weight.dtype != up.weight.dtype
            ):
                return "its adapters have modules other than plain nn.Linear of one dtype"
            left = up.weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            right = down.weight.unflatten(0, (count, -1))
            if not getattr(module, "_did_swap_in_out_features", False):
                left, right = right.mT, left.mT
            deltas.setdefault(module.parameter_name, []).append((left, right, module.scaling[name]))
        module = module.base_layer
    if _is_llama4(module):
        if is_hooked(vars(module)) or not unpatched(type(module)):
            return "its experts have hooks"
    elif not isinstance(module.config, _OwnConfig):
        return "the config of its experts was replaced"
    return _obstacle_in_stacks(module) or (module, deltas)


class FusedWrapper(ParamWrapper):
    _original = ParamWrapper

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("adapter_names") is not None:
            found: Any = "experts take no adapter_names"
        elif ParamWrapper.forward is not _WRAPPER_FORWARD or not is_plain_call(x):
            found = NOT_PLAIN
        else:
            found = _deltas_of(self)
        if isinstance(found, str):
            note_reason(found)
            return ParamWrapper.forward(self, x, *args, **kwargs)
        experts, deltas = found
        kwargs.pop("adapter_names", None)
        if _is_llama4(experts):
            return _llama4_forward(experts, x, deltas)
        return experts(x, *args, **kwargs, deltas=deltas)


FusedWrapper.__name__ = ParamWrapper.__name__
_WRAPPER_FORWARD = unpatched(ParamWrapper)


def _with_adapters(y: Tensor, x: Tensor, deltas: Any, transposed: bool, index: Tensor) -> Tensor:
    """Adds to y each row's product with its expert's adapters. `transposed` means (in, out)."""
    for left, right, scale in deltas:
        A, B = (right.mT, left.mT) if transposed else (left, right)
        if A.dtype != y.dtype and not (A.dtype == torch.float32 and y.dtype in HALVES):
            A, B = A.to(y.dtype), B.to(y.dtype)
        with torch.autocast(x.device.type, enabled=False):
            y = linear(x.to(y.dtype), A, B, scale=scale, add=y, index=index)
    return y


def _llama4_forward(experts: Any, hidden_states: Tensor, deltas: Deltas) -> Tensor:
    each = torch.arange(len(experts.down_proj), device=hidden_states.device)

    def project(x: Tensor, name: str) -> Tensor:
        return _with_adapters(x.bmm(getattr(experts, name)), x, deltas.get(name, ()), True, each)

    x = hidden_states.reshape(len(each), -1, experts.hidden_size)
    gate, up = project(x, "gate_up_proj").chunk(2, -1)
    return project(up * experts.act_fn(gate), "down_proj").flatten(0, 1)


def _base_product(
    implementation: str | None, ids: Tensor, count: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Multiplies rows that are sorted by expert by a stack of (in, out), as the model is set to."""
    if implementation == "batched_mm":
        return lambda x, stack: x.unsqueeze(1).bmm(stack[ids.clamp_max(count - 1)]).squeeze(1)
    bounds = torch.arange(count, device=ids.device)
    ends = torch.searchsorted(ids, bounds, right=True, out_int32=True)
    if implementation not in (None, "eager"):
        return lambda x, stack: moe._grouped_mm(x, stack, ends)
    sizes = torch.diff(
        ends, prepend=ends.new_zeros(1), append=ends.new_full((1,), len(ids))
    ).tolist()

    def one_by_one(x: Tensor, stack: Tensor) -> Tensor:
        parts, matrices = x.split(sizes), stack.unbind()
        products = [
            rows @ matrices[min(i, count - 1)]
            for i, rows in enumerate(parts)
            if len(rows) or i == 0
        ]
        return torch.cat(products)

    return one_by_one


def _experts_forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    deltas: Deltas | None = None,
) -> Tensor:
    implementation = self.config.shared._experts_implementation
    if deltas is None:  # PEFT's code is calling.
        own = moe.ALL_EXPERTS_FUNCTIONS.get_interface(
            implementation, type(self).forward.__wrapped__
        )
        return own(self, hidden_states, top_k_index, top_k_weights)
    count, chosen = len(self.down_proj), top_k_index.shape[-1]
    ids, order = top_k_index.flatten().sort()
    index = ids.clamp_max(count - 1)
    multiply = _base_product(implementation, ids, count)
    # With experts on other ranks, their rows have the id `count`, and no product writes them. What
    # such a row holds stays in it, but would reach the gradients.
    is_elsewhere = (ids >= count)[:, None]

    def cleared(values: Tensor) -> Tensor:
        return values.masked_fill_(is_elsewhere, 0) if torch.is_grad_enabled() else values

    def project(x: Tensor, name: str) -> Tensor:
        stack = getattr(self, name)
        y = multiply(x, stack if self.is_transposed else stack.mT)
        if self.has_bias:
            y = y.add_(getattr(self, f"{name}_bias")[index])
        return _with_adapters(y, x, deltas.get(name, ()), self.is_transposed, index)

    first, second = _stack_names(self)
    inner = cleared(project(cleared(hidden_states[order // chosen]), first))
    gated = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
    y = project(gated, second).masked_fill_(is_elsewhere, 0)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
    weighted = y[places].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


if moe is not None:
    moe.ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)
