"""R R^T for the roots of operator.py, whose entries cost O(k^2) each and not O(n k)."""

from typing import Any

import torch
from linear_operator.operators import (
    CatLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    RootLinearOperator,
)
from torch import Tensor

from .._woodbury import Factored


class RootOperator(RootLinearOperator):
    @classmethod
    def side_by_side(cls, columns: Tensor, diagonal: Tensor) -> "RootOperator":
        """The operator columns @ columns.mT + diag(diagonal), where the diagonal may have zeros."""
        is_zero = diagonal == 0
        root = diagonal.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
        parts = DenseLinearOperator(columns), DiagLinearOperator(root)
        return cls(CatLinearOperator(*parts, dim=-1, output_device=columns.device))

    def _product(self) -> Any:
        root = self.root
        if isinstance(root, CatLinearOperator) and root.cat_dim == -1:
            return sum(
                part @ part if isinstance(part, DiagLinearOperator) else RootLinearOperator(part)
                for part in root.linear_ops
            )
        if not (hasattr(root, "_factored") and root.is_square):
            return RootLinearOperator(root)
        terms = root._factored()
        up, down, diagonal = terms
        return root._from_factored(
            Factored(
                torch.cat([terms.times(down.mT), up], -1),
                torch.cat([up.mT, down * diagonal.unsqueeze(-2)], -2),
                diagonal.square(),
            )
        )

    def _diagonal(self) -> Tensor:
        return self._product()._diagonal()

    def _get_indices(self, *indices: Tensor) -> Tensor:
        return self._product()._get_indices(*indices)
