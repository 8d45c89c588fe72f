"""A LowRankMatrix for linear_operator and GPyTorch."""

from typing import Any

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from ._functional import matmul
from ._matrix import LowRankMatrix


class LowRankLinearOperator(LinearOperator):
    """The base class indexes, permutes and differentiates the tensors that it is given, so all have
    the whole batch shape, and `middle` and `diagonal` are columns: (..., k, 1) and (..., n, 1)."""

    @classmethod
    def of(
        cls, A: Tensor, B: Tensor, middle: Tensor | None, diagonal: Tensor | None, batch: torch.Size
    ) -> "LowRankLinearOperator":
        columns = [A.new_ones(A.shape[-1]) if middle is None else middle]
        columns += [] if diagonal is None else [diagonal]
        parts = [A, B, *(column.unsqueeze(-1) for column in columns)]
        return cls(
            *(part if part.shape[:-2] == batch else part.expand(*batch, -1, -1) for part in parts)
        )

    def _terms(self) -> dict[str, Any]:
        return {
            name: column.squeeze(-1)
            for name, column in zip(("middle", "diagonal"), self._args[2:], strict=False)
        }

    def _matrix(self) -> LowRankMatrix:
        return LowRankMatrix(*self._args[:2], **self._terms())

    def _matmul(self, rhs: Tensor) -> Tensor:
        return matmul(self._args[0], self._args[1], rhs, **self._terms())

    def _size(self) -> torch.Size:
        A, B, *_ = self._args
        return torch.Size((*A.shape[:-1], B.shape[-1]))

    def _transpose_nonbatch(self) -> "LowRankLinearOperator":
        A, B, *columns = self._args
        return type(self)(B.mT, A.mT, *columns)

    def _expand_batch(self, batch_shape: torch.Size) -> "LowRankLinearOperator":
        return type(self)(*(part.expand(*batch_shape, -1, -1) for part in self._args))

    def _diagonal(self) -> Tensor:
        return self._matrix().diagonal()

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        A, B, middle, *diagonal = self._args
        rows = (*batch_indices, row_index)
        values = ((A * middle.mT)[rows] * B.mT[(*batch_indices, col_index)]).sum(-1)
        if not diagonal:
            return values
        size = B.shape[-1]
        return values + diagonal[0].squeeze(-1)[rows] * (row_index % size == col_index % size)

    def to_dense(self) -> Tensor:
        return self._matrix().to_dense()

    # The defaults below use Cholesky or CG, which need a symmetric matrix and may not converge.

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int = 0) -> Any:
        if num_tridiag:
            return super()._solve(rhs, preconditioner, num_tridiag)
        return self._matrix().solve(rhs)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        # linear_operator's own solve gives a symmetric operator the symmetric gradient that its
        # users expect, and calls _solve() for all but small ones.
        if len(self._args) == 4 and torch.equal(self._args[0], self._args[1].mT):
            return super().solve(right_tensor, left_tensor)
        solution = self._matrix().solve(right_tensor)
        return solution if left_tensor is None else left_tensor @ solution

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        matrix = self._matrix()
        quadratic = None
        if inv_quad_rhs is not None:
            columns = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs
            quadratic = (columns * matrix.solve(columns)).sum((-2, -1) if reduce_inv_quad else -2)
        return quadratic, matrix.logdet() if logdet else None
