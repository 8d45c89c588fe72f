"""A product of DTensors, as our op on each rank's local shards."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._functional import linear, matmul


def _split_letter(letters: list[str], placements: tuple[Any, ...]) -> str:
    """The dimension that one dimension of the mesh is to split, or "". The factors' comes first."""
    pairs = zip(letters, placements, strict=True)
    return next((own[placement.dim] for own, placement in pairs if type(placement) is Shard), "")


def sharded_product(
    A: Tensor, B: Tensor, x: Tensor, middle: Tensor | None, scale: float, rows: bool
) -> Tensor | None:
    """Returns ``scale * A diag(middle) B x``, or None where ATen's composite is to compute it.

    As in einsum, each dimension has a letter. An operand with the letter that is split is sharded
    there. One without it is whole, and its gradient is a partial sum, as is a result without it.
    """
    operands: list[Any] = [A, B, x, *([] if middle is None else [middle])]
    if not all(
        type(own) is DTensor and own.device_mesh == operands[0].device_mesh for own in operands
    ):
        return None
    batched = A.dim() > 2 or B.dim() > 2 or (middle is not None and middle.dim() > 1)
    if batched or is_fake(x) or x.dim() > 10 or not (rows or scale == 1):
        return None
    others = "0123456789"[: x.dim() - 1]
    x_letters = others + "m" if rows or x.dim() == 1 else others[:-1] + "m" + others[-1]
    letters = ["nk", "km", x_letters, "k"][: len(operands)]
    result = x_letters.replace("m", "n")
    by_mesh_dim = zip(*(own.placements for own in operands), strict=True)
    splits = [_split_letter(letters, placements) for placements in by_mesh_dim]

    def placed(own: str, otherwise: Any) -> list[Any]:
        return [
            Replicate() if not split else Shard(own.index(split)) if split in own else otherwise
            for split in splits
        ]

    if not torch.is_grad_enabled():  # Or redistribute() would detach them in place, and fail.
        operands = [operand.detach() for operand in operands]
    up, down, vectors, *weights = (
        operand.redistribute(placements=placed(own, Replicate())).to_local(
            grad_placements=placed(own, Partial())
        )
        for operand, own in zip(operands, letters, strict=True)
    )
    if rows:
        y = linear(vectors, up, down, scale=scale)
    else:
        y = matmul(up, down, vectors, middle=weights[0] if weights else None)
    whole = torch.empty(
        [A.shape[0] if own == "m" else size for own, size in zip(x_letters, x.shape, strict=True)],
        device="meta",
    )
    return DTensor.from_local(
        y,
        operands[0].device_mesh,
        placed(result, Partial()),
        shape=whole.shape,
        stride=whole.stride(),
    )
