"""Which layers compress() replaces, and with which ranks."""

import collections
import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral, Real
from typing import Any, TypeAlias

from torch import Tensor, nn

Patterns: TypeAlias = str | Iterable[str] | None
# The tensor cores want rows of whole 16-byte chunks. Other ranks take up to 5 times as long.
_RANK_MULTIPLE = 8


def is_dense_layer(module: nn.Module) -> bool:
    """A subclass may compute something else, or have its weight read by its parent."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return type(module) in (nn.Linear, conv1d)


def dense_weight(layer: Any) -> Tensor:
    """As (out, in)."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, "*." + pattern)


def _listed(argument: str, patterns: Patterns, names: Iterable[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"lowrank: expected {argument} to hold names, but got {pattern!r}")
        if not any(_matches(name, pattern) for name in names):
            raise ValueError(
                f"lowrank: expected {argument} to name linear layers of the model, "
                f"but {pattern!r} names none"
            )
    return listed


def _check_sizes(keep: Any, rank: Any) -> None:
    if (keep is None) == (rank is None):
        raise ValueError(
            f"lowrank: expected exactly one of keep and rank, but got keep={keep} and rank={rank}"
        )
    if keep is not None and not (isinstance(keep, Real) and 0 < float(keep) <= 1):
        raise ValueError(f"lowrank: expected keep in (0, 1], but got {keep!r}")
    for own in rank.values() if isinstance(rank, Mapping) else [] if rank is None else [rank]:
        if not isinstance(own, Integral) or int(own) < 1:
            raise ValueError(f"lowrank: expected rank to be a positive integer, but got {own!r}")


def _spared_by_default(model: Any) -> dict[str, str]:
    """For transformers' models, what lies outside the base model is a head."""
    uses = collections.Counter(id(own) for _, own in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    body = set(getattr(model, "base_model", model).modules())
    reasons = {}
    for name, module in model.named_modules():
        if is_dense_layer(module) and uses[id(module.weight)] > 1:
            reasons[name] = "its weight is tied to another"
        elif module is head or module not in body or name.rpartition(".")[2] == "lm_head":
            reasons[name] = "it is the output head"
    return reasons


def _obstacle(layer: Any, rank: int) -> str | None:
    n, m = layer.weight.shape
    if rank * (n + m) >= n * m:
        return f"rank {rank} would not make it smaller"
    if "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        return "it has hooks, which a new layer would lose"
    if type(layer.weight) is not nn.Parameter or layer.weight.is_meta:
        return "its weight is not a plain parameter in memory"
    return None


def choose_ranks(
    model: nn.Module, keep: Any, rank: Any, include: Patterns, exclude: Patterns
) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the rank of each layer to replace, and the reason for leaving each other one."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"lowrank: expected model to be a torch.nn.Module, but got {type(model).__name__}"
        )
    if is_dense_layer(model):
        raise TypeError(
            "lowrank: expected model to hold its layers, but it is a layer itself. "
            "Use LowRankLinear.from_linear."
        )
    _check_sizes(keep, rank)
    layers: dict[str, Any] = {
        name: own for name, own in model.named_modules() if is_dense_layer(own)
    }
    known = [
        name for name, own in model.named_modules() if name in layers or isinstance(own, nn.Linear)
    ]
    by_name = _listed("rank", rank, known) if isinstance(rank, Mapping) else []
    included, excluded = _listed("include", include, known), _listed("exclude", exclude, known)
    spared = _spared_by_default(model)
    ranks, skipped = {}, {}
    for name, layer in layers.items():
        wanted, ranked, unwanted = (
            [own for own in patterns if _matches(name, own)]
            for patterns in (included, by_name, excluded)
        )
        if (
            unwanted
            or (include is not None and not wanted)
            or (isinstance(rank, Mapping) and not ranked)
        ):
            skipped[name] = "it was not asked for"
            continue
        if keep is None:
            own_rank = int(rank[name if name in ranked else ranked[0]] if ranked else rank)
        else:
            most = int(keep * layer.weight.numel() / max(1, sum(layer.weight.shape)))
            own_rank = most - most % _RANK_MULTIPLE or max(1, most)
        by_itself = any(f".{name}".endswith(f".{pattern}") for pattern in wanted + ranked)
        if reason := (None if by_itself else spared.get(name)) or _obstacle(layer, own_rank):
            skipped[name] = reason
        else:
            ranks[name] = own_rank
    return ranks, skipped
