"""A linear layer whose weight is a product of two thin factors."""

import math
from numbers import Integral
from typing import TypeVar

import torch
from torch import Tensor

from ._factored_weight import FactoredWeight
from ._functional import linear, require_tensors
from ._svd import truncated_factors

__all__ = ["LowRankLinear"]


def _parameter(values: Tensor) -> torch.nn.Parameter:
    """A contiguous copy, since safetensors refuses the column-major factors of an SVD."""
    return torch.nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format))


_Layer = TypeVar("_Layer", bound=torch.nn.Module)


def in_place_of(old: torch.nn.Module, new: _Layer) -> _Layer:
    """Gives `new` the mode of `old`, and the mark without which transformers initializes it."""
    vars(new)["_is_hf_initialized"] = True
    return new.train(old.training)


class LowRankLinear(torch.nn.Linear):
    """A replacement for ``torch.nn.Linear`` with the weight ``A @ B``.

    The ``state_dict`` has ``A`` (out_features, rank), ``B`` (rank, in_features) and, if there is
    one, ``bias`` (out_features,).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Linear's own would make a dense weight.
        for name, size in (
            ("in_features", in_features),
            ("out_features", out_features),
            ("rank", rank),
        ):
            if not isinstance(size, Integral):
                raise TypeError(f"lowrank: expected {name} to be an integer, but got {size!r}")
            if size < 0:
                raise ValueError(f"lowrank: expected {name} to be at least 0, but got {size}")
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        self.rank = int(rank)

        def empty(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.A = empty(out_features, rank)
        self.B = empty(rank, in_features)
        self.register_parameter("bias", empty(out_features) if bias else None)
        self.reset_parameters()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """``A @ B``, for code that reads a weight. It is built only if its values are used."""
        # The compiler drops a product whose values nothing uses.
        return self.A @ self.B if torch.compiler.is_compiling() else FactoredWeight(self.A, self.B)

    def reset_parameters(self) -> None:
        """B and the bias start as in ``torch.nn.Linear``, and A keeps the variance."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        keeping = math.sqrt(3 / max(self.rank, 1))
        torch.nn.init.uniform_(self.B, -bound, bound)
        torch.nn.init.uniform_(self.A, -keeping, keeping)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.A, self.B, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rank={self.rank}, bias={self.bias is not None}"
        )

    @classmethod
    def from_factors(cls, A: Tensor, B: Tensor, bias: Tensor | None = None) -> "LowRankLinear":
        """Returns a layer with copies of A (out_features, rank), B (rank, in_features) and bias."""
        require_tensors({"A": A, "B": B}, {"bias": bias})
        with torch.no_grad():
            linear(B.new_empty(0, *B.shape[-1:]), A, B, bias)  # Raises unless they fit together.
        layer = cls(B.shape[1], A.shape[0], A.shape[1], bias is not None, device="meta")
        layer.A, layer.B = _parameter(A), _parameter(B)
        if bias is not None:
            layer.bias = _parameter(bias)
        return layer

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, rank: int) -> "LowRankLinear":
        """Returns the closest layer of that rank, by a truncated SVD of the weight."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(
                f"lowrank: expected layer to be a torch.nn.Linear, but got {type(layer).__name__}"
            )
        result = cls.from_factors(*truncated_factors(layer.weight.detach(), rank), layer.bias)
        result.requires_grad_(layer.weight.requires_grad)
        if result.bias is not None:
            result.bias.requires_grad_(layer.bias.requires_grad)
        return in_place_of(layer, result)

    def to_linear(self) -> torch.nn.Linear:
        """Returns a dense layer with the same values."""
        layer = torch.nn.Linear(
            self.in_features, self.out_features, self.bias is not None, device="meta"
        )
        layer.weight = torch.nn.Parameter(
            self.A.new_empty(layer.weight.shape), self.A.requires_grad
        )
        with torch.no_grad():
            torch.mm(self.A, self.B, out=layer.weight)  # out= turns autocast off.
        if self.bias is not None:
            layer.bias = torch.nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return in_place_of(self, layer)
