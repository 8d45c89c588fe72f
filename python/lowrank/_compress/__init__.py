"""Replaces a model's linear layers by low-rank ones, and opens such a model again."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple

import torch

from .._optional import import_with_extra
from ..nn import LowRankLinear
from . import record
from .factors import best_factors, gather_grams
from .selection import Patterns, choose_ranks, dense_weight


class CompressedLayer(NamedTuple):
    rank: int
    # Of the weight, or with calibration of the layer's output on it, relative to their norms.
    error: float


@dataclass(frozen=True)
class Report:
    """The layers that were replaced, and for each other linear layer why it was not."""

    changed: dict[str, CompressedLayer] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{len(self.changed)} layers changed, {len(self.skipped)} skipped"]
        lines += [
            f"  {name}: rank {rank}, error {error:.3f}"
            for name, (rank, error) in self.changed.items()
        ]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.skipped.items()])


def _replace(model: torch.nn.Module, name: str, rank: int, gram: torch.Tensor | None) -> float:
    dense: Any = model.get_submodule(name)
    A, B, error = best_factors(dense_weight(dense).detach(), rank, gram)
    layer = LowRankLinear.from_factors(A, B).requires_grad_(dense.weight.requires_grad)
    layer.bias = dense.bias
    model.set_submodule(name, layer.train(dense.training))
    return error


def compress(
    model: torch.nn.Module,
    *,
    keep: float | None = None,
    rank: int | Mapping[str, int] | None = None,
    calibration: Iterable[Any] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Report:
    """Replaces the ``nn.Linear`` and ``Conv1D`` layers of a model by ``LowRankLinear``, in place.

    A layer is named by its full name, by the end of that from a dot on, or by a glob pattern. Tied
    weights and the output head are left alone, unless they are named without a wildcard.

    Args:
        keep: the share of each layer's parameters to keep. Ranks are rounded down to sizes that run
            fast. Give either this or ``rank``.
        rank: one for all layers, or a mapping from the layers to replace to their ranks.
        calibration: batches, each a tensor or a dict of the model's keywords. The factors then
            minimize each layer's error on these, and not that of its weight.
        include: if given, only these layers are replaced.
        exclude: these are not.
    """
    from tqdm.auto import tqdm  # It would double the time that `import lowrank` takes.

    ranks, skipped = choose_ranks(model, keep, rank, include, exclude)
    grams = {} if calibration is None else gather_grams(model, list(ranks), calibration)
    report = Report(skipped=skipped)
    try:
        for name, own in tqdm(ranks.items(), "compressing", unit="layer"):
            try:
                report.changed[name] = CompressedLayer(
                    own, _replace(model, name, own, grams.pop(name, None))
                )
            except RuntimeError as error:
                report.skipped[name] = f"it failed: {error}"
                warnings.warn(
                    f"lowrank: {name} stays dense, since {report.skipped[name]}", stacklevel=2
                )
    finally:
        record.note_ranks(model)
    return report


def from_pretrained(path: str | PathLike[str], **options: Any) -> Any:
    """Opens what ``save_pretrained`` of a compressed Hugging Face model wrote.

    ``options`` are those of transformers' ``from_pretrained``. No dense layer is ever allocated.
    """
    return import_with_extra("_compress.loading", "transformers").load(path, options)
