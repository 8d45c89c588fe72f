"""Runs a model on the calibration batches, and keeps what a fit needs of each layer's inputs."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .selection import dense_weight, is_dense_layer

_MOST_SAMPLE_ROWS = 256


def _fingerprints(rows: Tensor) -> Tensor:
    """Equal rows get equal integers, wherever they stand. Others hardly ever do."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-(2**62), 2**62, rows.shape[1:], generator=generator, device="cpu")
    bits = rows.float().view(torch.int32)
    return (bits * weights.to(rows.device)).sum(1)


class Inputs:
    """Of one layer. Its rows are X, or W X where those are no longer.

    `gram` is the sum of all rows' outer products. `sample` has the distinct rows with the smallest
    fingerprints, which is a random choice that does not depend on their order.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        size = min(weight.shape)
        self.rows = 0
        self.gram = weight.new_zeros(size, size, dtype=torch.float64)
        self._seen = weight.new_zeros(0, dtype=torch.int64)  # Fingerprints, distinct and sorted.
        self._counts = torch.zeros_like(self._seen)
        self._sample = self.gram.new_zeros(0, size)

    @property
    def distinct_rows(self) -> int:
        return len(self._seen)

    def add(self, x: Tensor) -> None:
        rows = x.double()
        if self._weight.shape[0] <= self._weight.shape[1]:
            rows = rows @ self._weight.double().T
        self.rows += len(rows)
        self.gram.addmm_(rows.T, rows)
        new = _fingerprints(x)
        sampled = torch.cat([self._seen[: len(self._sample)], new])
        counts = torch.cat([self._counts, torch.ones_like(new)])
        self._seen, places = torch.cat([self._seen, new]).unique(return_inverse=True)
        self._counts = torch.zeros_like(self._seen).index_add_(0, places, counts)
        sampled, order = sampled.sort(stable=True)
        chosen = order[torch.searchsorted(sampled, self._seen[:_MOST_SAMPLE_ROWS])]
        self._sample = torch.cat([self._sample, rows])[chosen]

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Up to an eighth of the distinct rows, and the Gram matrix without any copy of them."""
        rows = self._sample[: max(1, self.distinct_rows // 8)]
        return rows, self.gram - rows.T @ (rows * self._counts[: len(rows), None])


class _Padding:
    """Which rows of a layer's input are padding, by the masks of the batch that is running."""

    def __init__(self, model: Any, cleanup: contextlib.ExitStack) -> None:
        self.begin({})
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            cleanup.enter_context(model.get_encoder().register_forward_hook(self._note_encoded))

    def begin(self, batch: Mapping[str, Any]) -> None:
        self._batch = batch
        self._encoded: Tensor | None = None

    def _note_encoded(self, _: nn.Module, args: Any, output: Any) -> None:
        self._encoded = output[0]

    def real_rows(self, x: Tensor) -> Tensor:
        is_decoders = self._encoded is not None and x.data_ptr() != self._encoded.data_ptr()
        mask = self._batch.get("decoder_attention_mask" if is_decoders else "attention_mask")
        rows = x.reshape(-1, x.shape[-1])
        # Some models flatten the batch before a layer.
        if isinstance(mask, Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.to(x.device, torch.bool).flatten()]
        return rows


def calibrate(
    model: nn.Module, names: list[str], batches: Iterable[Any]
) -> tuple[dict[str, Inputs], list[str]]:
    """Returns the inputs of those layers that were reached, and the names of the layers that took
    the last input of all: the model's heads."""
    from tqdm.auto import tqdm

    if not isinstance(batches, Iterable):
        raise TypeError(
            f"lowrank: expected calibration to be batches or False, but got {batches!r}"
        )
    inputs: dict[str, Inputs] = {}
    wanted = set(names)
    layers = {layer: name for name, layer in model.named_modules() if is_dense_layer(layer)}
    heads: list[str] = []
    last_input = None

    def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal heads, last_input
        name, x = layers[layer], [*args, *kwargs.values()][0]
        heads, last_input = [*heads, name] if x is last_input else [name], x
        if name in wanted and len(rows := padding.real_rows(x)) > 0:
            if name not in inputs:
                inputs[name] = Inputs(dense_weight(layer))
            inputs[name].add(rows)

    def moved(value: Any) -> Any:
        return value.to(next(model.parameters()).device) if isinstance(value, Tensor) else value

    count = 0
    with contextlib.ExitStack() as cleanup, torch.no_grad():
        padding = _Padding(model, cleanup)
        for layer in layers:
            cleanup.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for count, batch in enumerate(tqdm(batches, "calibrating", unit="batch"), 1):
            if not isinstance(batch, Tensor | Mapping):
                raise TypeError(
                    "lowrank: expected each batch of calibration to be a Tensor or a dict, "
                    f"but batch {count} is {type(batch).__name__}"
                )
            if isinstance(batch, Tensor):
                padding.begin({})
                model(moved(batch))
            else:
                padding.begin(batch)
                model(**{key: moved(value) for key, value in batch.items()})
    if count == 0:
        raise ValueError("lowrank: expected calibration to have a batch, but it is empty")
    return inputs, heads


def unfit_layers(
    model: nn.Module, ranks: dict[str, int], inputs: dict[str, Inputs]
) -> dict[str, str]:
    """The layers that the calibration says too little about, with the reasons.

    A fit to too few rows is exact on them, and useless on any other. It raises if that is so of a
    layer that saw all of the calibration, and not only a part, as a pooler or an expert does.
    """
    most = max((own.rows for own in inputs.values()), default=0)
    # Repeated batches say nothing new. A first layer also sees repeated tokens, so it cannot tell.
    share = max((own.distinct_rows / own.rows for own in inputs.values()), default=1)
    needed = {
        name: max(min(dense_weight(model.get_submodule(name)).shape), 4 * rank)
        for name, rank in ranks.items()
    }
    unfit = {name: "the calibration never reaches it" for name in ranks if name not in inputs}
    for name in sorted(inputs, key=needed.__getitem__, reverse=True):
        rows = round(inputs[name].rows * share)
        if rows >= needed[name]:
            continue
        if inputs[name].rows == most:
            raise ValueError(
                f"lowrank: expected calibration of at least {needed[name]} distinct rows (tokens) "
                f"for {name} at rank {ranks[name]}, but it has {rows}. Ten times that is better"
            )
        unfit[name] = f"it needs {needed[name]} rows of calibration, but gets {rows}"
    return unfit
