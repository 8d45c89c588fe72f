"""The factors with the least error, on a layer's weight W or on its outputs W X.

Either way they project onto the leading left singular vectors, which come from a Gram matrix on W's
shorter side. In float64 that is as exact as an SVD in float32, and ten times as quick.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .selection import dense_weight

# The weight's own error counts this little beside that on the calibration, and so decides only
# where the calibration says nothing.
_DAMPING = 1e-7


def gather_grams(model: nn.Module, names: list[str], batches: Iterable[Any]) -> dict[str, Tensor]:
    """X X^T of each layer's inputs, or W X (W X)^T if that is no larger. Padding is left out."""
    from tqdm.auto import tqdm

    grams: dict[str, Tensor] = {}
    layers = {model.get_submodule(name): name for name in names}
    mask = None

    def note(layer: nn.Module, args: Any, kwargs: Any) -> None:
        x, weight = [*args, *kwargs.values()][0], dense_weight(layer)
        if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
            x = x[mask.to(x.device, torch.bool)]
        rows = x.flatten(0, -2).double() if x.dim() > 1 else x[None].double()
        if weight.shape[0] <= weight.shape[1]:
            rows = rows @ weight.double().T
        grams[layers[layer]] = rows.T @ rows + grams.get(layers[layer], 0)

    def moved(value: Any) -> Any:
        return value.to(next(model.parameters()).device) if isinstance(value, Tensor) else value

    count = 0
    with contextlib.ExitStack() as cleanup, torch.no_grad():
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
                mask = None
                model(moved(batch))
            else:
                mask = batch.get("attention_mask")
                model(**{key: moved(value) for key, value in batch.items()})
    if count == 0:
        raise ValueError("lowrank: expected calibration to have a batch, but it is empty")
    return grams


def _damped(gram: Tensor, plain: Tensor) -> Tensor:
    share = _DAMPING * gram.trace() / plain.trace()
    return gram + torch.where(share > 0, share, 1) * plain


def best_factors(weight: Tensor, rank: int, gram: Tensor | None) -> tuple[Tensor, Tensor, float]:
    """Returns A, B and the relative error. `gram` is as gather_grams() gives it."""
    if not all(bool(part.isfinite().all()) for part in (weight, gram) if part is not None):
        raise RuntimeError("its weight or its inputs hold inf or NaN")
    W = weight.double()
    if W.shape[0] <= W.shape[1]:
        values, vectors = torch.linalg.eigh(W @ W.T if gram is None else _damped(gram, W @ W.T))
        basis = vectors[:, -rank:].flip(1)
    else:
        identity = torch.eye(W.shape[1], dtype=W.dtype, device=W.device)
        outputs = W if gram is None else W @ torch.linalg.cholesky(_damped(gram, identity))
        values, vectors = torch.linalg.eigh(outputs.T @ outputs)
        leading = values[-rank:].flip(0)
        # A direction that is only rounding noise would not be orthogonal to the others.
        scales = torch.where(leading > 1e-13 * values[-1], leading.rsqrt(), 0)
        basis = outputs @ vectors[:, -rank:].flip(1) * scales
    down = basis.T @ W
    root = down.norm(dim=1).sqrt().clamp_min(1e-100)  # Both factors get the same share of the size.
    error = (values[:-rank].sum() / values.sum()).nan_to_num(0).clamp_min(0).sqrt().item()
    return (basis * root).to(weight.dtype), (down / root[:, None]).to(weight.dtype), error
