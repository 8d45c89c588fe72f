"""The operator. Every method is exact: the base class's would use CG, Lanczos or random probes."""

import contextlib
from typing import Any

import torch
from linear_operator.operators import (
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    RootLinearOperator,
    TriangularLinearOperator,
)
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .._matrix import LowRankMatrix, product
from .._woodbury import Factored, Woodbury, identity_like
from . import roots
from .root_operator import RootOperator


class LowRankLinearOperator(LinearOperator):
    """The base class indexes, permutes and differentiates the tensors that it is given, so all have
    the whole batch shape, and `middle` and `diagonal` are columns: (..., k, 1) and (..., n, 1)."""

    _result_dtype: torch.dtype | None = None  # As in LowRankMatrix.

    @classmethod
    def of(
        cls, A: Tensor, B: Tensor, middle: Tensor | None, diagonal: Tensor | None
    ) -> "LowRankLinearOperator":
        columns = [A.new_ones(A.shape[-1]) if middle is None else middle]
        columns += [] if diagonal is None else [diagonal.expand(*diagonal.shape[:-1], B.shape[-1])]
        parts = [A, B, *(column.unsqueeze(-1) for column in columns)]
        batch = torch.broadcast_shapes(*(part.shape[:-2] for part in parts))
        return cls(
            *(part if part.shape[:-2] == batch else part.expand(*batch, -1, -1) for part in parts)
        )

    def _parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The arguments of of()."""
        A, B, middle, *diagonal = self._args
        return A, B, middle.squeeze(-1), diagonal[0].squeeze(-1) if diagonal else None

    def _matrix(self) -> LowRankMatrix:
        A, B, middle, diagonal = self._parts()
        return LowRankMatrix(A, B, middle=middle, diagonal=diagonal)._giving(self._result_dtype)

    def _factored(self) -> Factored:
        A, B, middle, diagonal = self._parts()
        return Factored.of(A, B, middle, A.new_zeros(B.shape[-1]) if diagonal is None else diagonal)

    def _from_factored(self, terms: Factored) -> "LowRankLinearOperator":
        """The terms of a root cancel as those of an inverse do, so they stay in float64."""
        return class_for(self.dtype, terms.up.dtype).of(terms.up, terms.down, None, terms.diagonal)

    def _operand(self, name: str, values: Tensor) -> Tensor:
        if not torch.can_cast(values.dtype, self.dtype):
            raise TypeError(
                f"lowrank: expected {name} that an operator of dtype {self.dtype} can hold, but "
                f"got {values.dtype}"
            )
        return values.to(self._args[0].dtype)

    def _require_square(self, what: str) -> None:
        if not self.is_square:
            raise RuntimeError(
                f"lowrank: {what} needs a square matrix, but this has shape {tuple(self.shape)}"
            )

    # Products and entries.

    def _matmul(self, rhs: Tensor) -> Tensor:
        A, B, middle, diagonal = self._parts()
        return product(A, B, rhs, middle, diagonal, self._result_dtype)

    def matmul(self, other: Any) -> Any:
        return self._matmul(other) if isinstance(other, Tensor) else super().matmul(other)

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
        A, B = self._matrix()._weighted_factors()
        rows = (*batch_indices, row_index)
        values = (A[rows] * B.mT[(*batch_indices, col_index)]).sum(-1)
        if (diagonal := self._parts()[3]) is not None:
            size = B.shape[-1]
            values = values + diagonal[rows] * (row_index % size == col_index % size)
        return values.to(self.dtype)

    def to_dense(self) -> Tensor:
        return self._matrix().to_dense()

    # What is again a low-rank matrix plus a diagonal stays this operator.

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Any:
        A, B, middle, *diagonal = (part[batch_indices] for part in self._args)
        slices = isinstance(row_index, slice) and isinstance(col_index, slice)
        if slices and diagonal:
            rows, cols = (range(B.shape[-1])[index] for index in (row_index, col_index))
            if not (rows and cols) or rows[-1] < cols[0] or cols[-1] < rows[0]:
                diagonal = []  # The block lies beside it.
            slices = not diagonal or rows == cols
        if not slices:
            return super()._getitem(row_index, col_index, *batch_indices)
        kept = (column[..., row_index, :] for column in diagonal)
        return type(self)(A[..., row_index, :], B[..., col_index], middle, *kept)

    def repeat(self, *sizes: Any) -> Any:
        if len(sizes) < max(3, self.dim()) or tuple(sizes[-2:]) != (1, 1):
            return super().repeat(*sizes)
        return type(self)(*(part.repeat(*sizes) for part in self._args))

    def _sum_batch(self, dim: int) -> "LowRankLinearOperator":
        A, B, middle, *diagonal = self._args
        return type(self)(
            A.movedim(dim, -2).flatten(-2),
            *(part.movedim(dim, -3).flatten(-3, -2) for part in (B, middle)),
            *(column.sum(dim) for column in diagonal),
        )

    def mul(self, other: Any) -> Any:
        # The base class builds the dense matrix for a batch of constants that is wider than ours.
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> "LowRankLinearOperator":
        A, B, middle, diagonal = self._parts()
        factor = self._operand("a constant", other).unsqueeze(-1)
        return self.of(A, B, middle * factor, None if diagonal is None else diagonal * factor)

    def add_diagonal(self, diag: Tensor) -> "LowRankLinearOperator":
        self._require_square("add_diagonal")
        if diag.shape[-1:] not in ((), (1,), self.shape[-1:]):
            raise RuntimeError(
                f"lowrank: expected diag of shape (..., {self.shape[-1]}) or (..., 1), "
                f"but it has shape {tuple(diag.shape)}"
            )
        A, B, middle, diagonal = self._parts()
        diag = self._operand("diag", diag)
        return self.of(A, B, middle, diag if diagonal is None else diagonal + diag)

    def add_low_rank(self, low_rank_mat: Any, *_: Any, **__: Any) -> Any:
        columns = low_rank_mat.to_dense()
        return self + self.of(columns, columns.mT, None, None)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, DiagLinearOperator) and other.matrix_shape == self.matrix_shape:
            return self.add_diagonal(other.diagonal())
        if not isinstance(other, LowRankLinearOperator) or other.matrix_shape != self.matrix_shape:
            return super().__add__(other)
        batch = torch.broadcast_shapes(self.batch_shape, other.batch_shape)
        both = [operator._expand_batch(batch)._args for operator in (self, other)]
        joined = (torch.cat([own[i] for own in both], dim) for i, dim in enumerate((-1, -2, -2)))
        diagonals = [column for own in both for column in own[3:]]
        kind = type(other if self._result_dtype is None else self)
        return kind(*joined, *([sum(diagonals)] if diagonals else []))

    # Solves and determinants, by Woodbury's identity.

    def _woodbury(self, what: str) -> Woodbury:
        self._require_square(what)
        return Woodbury(self._factored())

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int = 0) -> Any:
        return super()._solve(rhs, preconditioner, num_tridiag) if num_tridiag else self.solve(rhs)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        columns = self._matrix()._columns_of(right_tensor)
        solution = self._woodbury("solve").solve(columns)
        if left_tensor is not None:
            solution = left_tensor.to(solution.dtype) @ solution
        return (solution.squeeze(-1) if right_tensor.dim() == 1 else solution).to(self.dtype)

    def inverse(self) -> Any:
        return self._matrix().inverse().to_linear_operator()

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        return self.inv_quad_logdet(inv_quad_rhs, False, reduce_inv_quad)[0]

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        woodbury = self._woodbury("inv_quad_logdet")
        quadratic = None
        if inv_quad_rhs is not None:
            columns = self._matrix()._columns_of(inv_quad_rhs)
            products = columns * woodbury.solve(columns)
            quadratic = products.sum((-2, -1) if reduce_inv_quad else -2).to(self.dtype)
        return quadratic, woodbury.logdet().to(self.dtype) if logdet else None

    # Roots. The base class draws its samples with them.

    def _symmetric_factored(self, what: str) -> Factored:
        self._require_square(what)
        terms = self._factored()
        if not roots.is_symmetric(terms, self.dtype):
            raise NotPSDError(f"lowrank: {what} needs a symmetric matrix, but A @ B is not")
        return terms

    def _inverse_root(self, what: str, terms: Factored) -> Factored:
        root = roots.definite_root(terms, inverse=True)
        if root is None:
            raise NotPSDError(f"lowrank: {what} needs a positive definite matrix, but this is not")
        return root

    def root_decomposition(self, method: str | None = None) -> Any:
        if method in ("cholesky", "pivoted_cholesky"):
            return super().root_decomposition(method)
        terms = self._symmetric_factored("root_decomposition")
        up, down, diagonal = terms
        if bool(diagonal.any()):
            if (root := roots.definite_root(terms, inverse=False)) is not None:
                return RootOperator(self._from_factored(root))
            if bool((diagonal >= 0).all()):
                with contextlib.suppress(NotPSDError):
                    columns = roots.thin_root(up, down, self.dtype).to(self.dtype)
                    return RootOperator.side_by_side(columns, diagonal.to(self.dtype))
            up = _dense(terms)  # It may still be semidefinite.
            down = identity_like(up)
        return RootLinearOperator(roots.thin_root(up, down, self.dtype).to(self.dtype))

    def root_inv_decomposition(
        self, initial_vectors: Any = None, test_vectors: Any = None, method: str | None = None
    ) -> Any:
        if method == "cholesky":
            return super().root_inv_decomposition(method=method)
        what = "root_inv_decomposition"
        root = self._inverse_root(what, self._symmetric_factored(what))
        return RootOperator(self._from_factored(roots.with_leading_factors(root)))

    def sqrt_inv_matmul(self, rhs: Tensor, lhs: Tensor | None = None) -> Any:
        terms, diagonal = (
            roots.symmetrized(self._symmetric_factored("sqrt_inv_matmul")),
            self._parts()[3],
        )
        # Only beside a multiple of the identity is the symmetric root of low rank too.
        if (
            diagonal is not None
            and (diagonal.stride(-1) == 0 or not diagonal.requires_grad)
            and bool(((diagonal == diagonal[..., :1]) & (diagonal > 0)).all())
            and self.shape[-1] > self._args[0].shape[-1]
        ):
            root: Any = self._from_factored(self._inverse_root("sqrt_inv_matmul", terms))
        elif both := roots.square_roots(_dense(terms)):
            root = both[1].to(self.dtype)
        else:
            raise NotPSDError(
                "lowrank: sqrt_inv_matmul needs a positive definite matrix, but this is not"
            )
        if lhs is None:
            return root @ rhs
        product = lhs @ (root @ rhs.unsqueeze(-1) if rhs.dim() == 1 else root @ rhs)
        quadratic = self.inv_quad(lhs.mT, reduce_inv_quad=False)
        return product.squeeze(-1) if rhs.dim() == 1 else product, quadratic

    # Decompositions whose results are dense. They work on the dense float64 matrix.

    def _cholesky(self, upper: bool = False) -> Any:
        dense = _dense(self._symmetric_factored("cholesky"))
        factor, failed = torch.linalg.cholesky_ex(dense, upper=upper)
        if bool(failed.any()):
            raise NotPSDError("lowrank: cholesky needs a positive definite matrix, but this is not")
        return TriangularLinearOperator(factor.to(self.dtype).contiguous(), upper=upper)

    def _symeig(self, eigenvectors: bool = False, return_evals_as_lazy: bool = False) -> Any:
        values, vectors = torch.linalg.eigh(_dense(self._symmetric_factored("eigh")))
        basis = DenseLinearOperator(vectors.to(self.dtype)) if eigenvectors else None
        return values.to(self.dtype), basis

    def diagonalization(self, method: str | None = None) -> Any:
        return self._symeig(eigenvectors=True)

    def _svd(self) -> Any:
        parts = torch.linalg.svd(_dense(self._factored()), full_matrices=False)
        U, S, Vh = (part.to(self.dtype) for part in parts)
        return DenseLinearOperator(U), S, DenseLinearOperator(Vh.mT)


class _WideOperator(LowRankLinearOperator):
    """Its terms are float64. The base class builds operators from their class and their tensors
    alone, so each dtype of the results is a class."""

    def __init__(self, *parts: Tensor) -> None:
        super().__init__(*(part.double() for part in parts))

    @property
    def dtype(self) -> Any:
        return self._result_dtype

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = self._args[0].new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        return class_for(like.dtype, torch.float64)(*(part.to(like.device) for part in self._args))

    def type(self, dtype: torch.dtype) -> Any:
        return self.to(dtype)


class Float32Operator(_WideOperator):
    _result_dtype = torch.float32


class BFloat16Operator(_WideOperator):
    _result_dtype = torch.bfloat16


class Float16Operator(_WideOperator):
    _result_dtype = torch.float16


def class_for(results: torch.dtype, terms: torch.dtype) -> Any:
    wide = (own for own in _WideOperator.__subclasses__() if own._result_dtype == results)
    return LowRankLinearOperator if results == terms else next(wide, LowRankLinearOperator)


def _dense(terms: Factored) -> Tensor:
    product = terms.up @ terms.down
    square = product.shape[-2] == product.shape[-1]
    return product + torch.diag_embed(terms.diagonal) if square else product
