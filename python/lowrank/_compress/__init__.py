"""Replaces a model's linear layers by low-rank ones."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from .._transformers import saving
from ..nn import LowRankLinear, in_place_of
from .calibration import Inputs, calibrate, unfit_layers
from .factors import best_factors
from .selection import Patterns, choose_ranks, dense_weight


class CompressedLayer(NamedTuple):
    rank: int
    # Relative. It is that of the weight, or with calibration that of the layer's output on rows
    # that were left out of a fit.
    error: float


@dataclass(frozen=True)
class Report:
    """The layers that were replaced, and for each other weight matrix why it was not."""

    changed: dict[str, CompressedLayer] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{len(self.changed)} layers changed, {len(self.skipped)} skipped"]
        lines += [
            f"  {name}: rank {rank}, error {error:.3f}"
            for name, (rank, error) in self.changed.items()
        ]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.skipped.items()])


def _replace(model: torch.nn.Module, name: str, rank: int, inputs: Inputs | None) -> float:
    dense: Any = model.get_submodule(name)
    A, B, error = best_factors(dense_weight(dense).detach(), rank, inputs)
    layer = LowRankLinear.from_factors(A, B).requires_grad_(dense.weight.requires_grad)
    layer.bias = dense.bias
    model.set_submodule(name, in_place_of(dense, layer))
    return error


def compress(
    model: torch.nn.Module,
    *,
    keep: float | None = None,
    rank: int | Mapping[str, int] | None = None,
    calibration: Iterable[Any] | Literal[False] | None = None,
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
            minimize each layer's error on these. False asks for the plain SVD of each weight, which
            ruins most trained models.
        include: if given, only these layers are replaced.
        exclude: these are not.
    """
    from tqdm.auto import tqdm  # It would double the time that `import lowrank` takes.

    include, exclude = (
        list(own) if isinstance(own, Iterator) else own for own in (include, exclude)
    )
    ranks, skipped = choose_ranks(model, keep, rank, include, exclude)
    if ranks and calibration is None:
        raise ValueError(
            "lowrank: expected calibration, such as a list of batches of the model's inputs, but "
            "got none. calibration=False asks for a plain SVD, which ruins most trained models"
        )
    inputs: dict[str, Inputs] = {}
    if ranks and calibration is not None and calibration is not False:
        inputs, heads = calibrate(model, list(ranks), calibration)
        unfit = unfit_layers(model, ranks, inputs)
        ranks, skipped = choose_ranks(model, keep, rank, include, exclude, heads, unfit)
    report = Report(skipped=skipped)
    try:
        for name, own in tqdm(ranks.items(), "compressing", unit="layer"):
            try:
                error = _replace(model, name, own, inputs.pop(name, None))
                report.changed[name] = CompressedLayer(own, error)
            except RuntimeError as failure:
                report.skipped[name] = f"it failed: {failure}"
                warnings.warn(
                    f"lowrank: {name} stays dense, since {report.skipped[name]}", stacklevel=2
                )
    finally:
        saving.untie(model, list(report.changed))
    return report
