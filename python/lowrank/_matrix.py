"""A matrix that is kept as its factors."""

from typing import Any

import torch
from torch import Tensor

from ._functional import matmul, require_tensors
from ._optional import import_with_extra
from ._svd import truncated_factors
from ._woodbury import Terms, Woodbury


def _summary(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


class LowRankMatrix:
    """``A @ diag(middle) @ B + diag(diagonal)``, with the arguments of :func:`lowrank.matmul`.

    It holds the tensors themselves, so gradients reach them and their changes show.
    """

    # NumPy would otherwise wrap this in an array of objects.
    __array_ufunc__ = None

    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        *,
        middle: Tensor | None = None,
        diagonal: Tensor | complex | None = None,
    ) -> None:
        self.A = A
        self.B = B
        self.middle = middle
        self.added_diagonal = diagonal
        require_tensors({"A": A, "B": B}, {"middle": middle})
        if A.dim() < 2 or B.dim() < 2 or A.device != B.device or A.dtype != B.dtype:
            raise RuntimeError(
                "lowrank: expected A (..., n, k) and B (..., k, m) of one dtype and on one device, "
                f"but A is {_summary(A)} and B is {_summary(B)}"
            )
        # A product with no vectors checks the rest, and broadcasts the batch dimensions.
        self._shape = torch.Size(
            (*self._times(B.new_empty(B.shape[-1], 0)).shape[:-1], B.shape[-1])
        )

    @classmethod
    def from_dense(cls, W: Tensor, rank: int) -> "LowRankMatrix":
        """Returns the closest matrix of that rank, by a truncated SVD."""
        return cls(*truncated_factors(W, rank))

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return self.A.dtype

    @property
    def device(self) -> torch.device:
        return self.A.device

    @property
    def mT(self) -> "LowRankMatrix":
        """The transpose. Nothing is copied."""
        return LowRankMatrix(self.B.mT, self.A.mT, middle=self.middle, diagonal=self.added_diagonal)

    def __repr__(self) -> str:
        return (
            f"LowRankMatrix(shape={tuple(self.shape)}, rank={self.A.shape[-1]}, "
            f"diagonal={self.added_diagonal is not None}, dtype={self.dtype}, device={self.device})"
        )

    def _times(self, v: Tensor) -> Tensor:
        return matmul(self.A, self.B, v, middle=self.middle, diagonal=self.added_diagonal)

    def __matmul__(self, v: Tensor) -> Tensor:
        return self._times(v) if isinstance(v, Tensor) else NotImplemented

    def __rmatmul__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            return NotImplemented
        if x.shape[-1:] != self.shape[-2:-1]:
            raise RuntimeError(
                f"lowrank: expected x of shape (..., {self.shape[-2]}) in x @ M, "
                f"but it has shape {tuple(x.shape)}"
            )
        columns = x if x.dim() == 1 else x.mT
        y = matmul(self.B.mT, self.A.mT, columns, middle=self.middle, diagonal=self.added_diagonal)
        return y if x.dim() == 1 else y.mT

    def to(self, *args: Any, **kwargs: Any) -> "LowRankMatrix":
        """Returns the matrix with ``Tensor.to`` applied to each of its tensors."""

        def move(value: Any) -> Any:
            return value.to(*args, **kwargs) if isinstance(value, Tensor) else value

        return LowRankMatrix(
            move(self.A), move(self.B), middle=move(self.middle), diagonal=move(self.added_diagonal)
        )

    def _up(self) -> Tensor:
        return self.A if self.middle is None else self.A * self.middle.unsqueeze(-2)

    def _diagonal_vector(self, dtype: torch.dtype) -> Tensor | None:
        if self.added_diagonal is None:
            return None
        # Adding a number to a tensor does not synchronize, as copying it to the device would.
        values = (self.A.new_zeros((), dtype=dtype) + self.added_diagonal).to(dtype)
        return values.expand(*values.shape[:-1], self.shape[-1])

    def diagonal(self) -> Tensor:
        """Returns the main diagonal of the whole matrix, without building it."""
        length = min(self.shape[-2:])
        result = (self._up()[..., :length, :] * self.B.mT[..., :length, :]).sum(-1)
        return result if self.added_diagonal is None else result + self.added_diagonal

    def to_dense(self) -> Tensor:
        """Builds the (..., n, m) matrix."""
        dense = self._up() @ self.B
        added = self._diagonal_vector(self.dtype)
        return dense if added is None else dense + torch.diag_embed(added)

    def _woodbury(self, what: str) -> Woodbury:
        added = self._diagonal_vector(torch.promote_types(self.dtype, torch.float64))
        if added is None:
            raise ValueError(
                f"lowrank: {what} needs a matrix with a diagonal, as in LowRankMatrix(A, B, "
                f"diagonal=d), but this one of rank {self.A.shape[-1]} has none"
            )
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise TypeError(f"lowrank: {what} needs a floating-point matrix, but got {self.dtype}")
        return Woodbury(Terms.of(self.A, self.B, self.middle, added))

    def _columns_of(self, v: Tensor) -> Tensor:
        """A right-hand side as a matrix. It must be one that this matrix could multiply."""
        require_tensors({"v": v}, {})
        columns = v.unsqueeze(-1) if v.dim() == 1 else v
        batches = zip(columns.shape[-3::-1], self.shape[-3::-1], strict=False)
        if (
            columns.shape[-2:-1] != self.shape[-1:]
            or any(1 != given != own != 1 for given, own in batches)
            or v.device != self.device
            or (v.dtype != self.dtype and not torch.is_autocast_enabled(v.device.type))
        ):
            raise RuntimeError(
                f"lowrank: expected v of length {self.shape[-1]} for a matrix that is "
                f"{self.dtype} of shape {tuple(self.shape)} on {self.device}, "
                f"but v is {_summary(v)}"
            )
        return columns

    def solve(self, v: Tensor) -> Tensor:
        """Returns ``inv(M) @ v`` for v of shape (n,) or (..., n, b), computed in float64.

        Each call factors the matrix, in O(n k^2). For many quick solves, use :meth:`inverse`.

        Raises:
            torch.linalg.LinAlgError: if the matrix is singular, or the solution fails its check.
        """
        columns = self._columns_of(v)
        solution = self._woodbury("solve").solve(columns).to(self.dtype)
        return solution.squeeze(-1) if v.dim() == 1 else solution

    def inverse(self) -> "LowRankMatrix":
        """Returns the inverse, in the same dtype, so each use is one fused product.

        Its two terms cancel, so a product is off by about the dtype's epsilon times the condition
        number. That suits a preconditioner; :meth:`solve` is accurate. The rank is the same, plus
        one for each diagonal entry that is far smaller than the others.
        """
        A, B, diagonal = (part.to(self.dtype) for part in self._woodbury("inverse").inverse())
        if not all(bool(part.isfinite().all()) for part in (A, B, diagonal)):
            raise torch.linalg.LinAlgError(
                f"lowrank: the terms of the inverse are beyond the range of {self.dtype}. "
                "Use solve, or a wider dtype"
            )
        return LowRankMatrix(A.contiguous(), B.contiguous(), diagonal=diagonal)

    def logdet(self) -> Tensor:
        """Returns the logarithm of the determinant: NaN where a real one is negative."""
        return self._woodbury("logdet").logdet().to(self.dtype)

    def to_linear_operator(self) -> Any:
        """Returns a ``linear_operator.LinearOperator``, for GPyTorch. Gradients flow through it."""
        operator = import_with_extra("_linear_operator", "linear_operator").LowRankLinearOperator
        return operator.of(self.A, self.B, self.middle, self._diagonal_vector(self.dtype))

    def to_scipy(self) -> Any:
        """Returns a ``scipy.sparse.linalg.LinearOperator`` that computes on this device."""
        return import_with_extra("_scipy", "scipy").to_scipy(self)
