"""Woodbury's identity for D + A diag(middle) B. All of it is in float64: float32 leaves a residual
of the order of 1 once D is 1e-4 of the low-rank part."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError, vector_norm

from ._functional import matmul

EPS = torch.finfo(torch.float64).eps
# The identity divides by the diagonal, so an entry this far below the others costs as many digits.
_SMALL = 2.0**-8
_MOST_CONDITION = 2.0**-6 / EPS
_MOST_REFINEMENTS = 10
_INVERSE_TOLERANCE = 0.01
_WIDER = (torch.float32, torch.float64)


def _largest(values: Tensor, dim: int) -> Tensor:
    """The largest magnitude along a dimension that may be empty."""
    values = values.detach().abs()
    return values.amax(dim) if values.shape[dim] else values.sum(dim)


def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


class Factored(NamedTuple):
    """``up @ down + diag(diagonal)`` in double precision. All three have the whole batch shape."""

    up: Tensor
    down: Tensor
    diagonal: Tensor

    @classmethod
    def of(cls, A: Tensor, B: Tensor, middle: Tensor | None, diagonal: Tensor) -> "Factored":
        wide = torch.promote_types(A.dtype, torch.float64)
        batch = torch.broadcast_shapes(
            A.shape[:-2],
            B.shape[:-2],
            diagonal.shape[:-1],
            () if middle is None else middle.shape[:-1],
        )
        up, down = (factor.to(wide).expand(*batch, -1, -1) for factor in (A, B))
        terms = cls(up, down, diagonal.to(wide).expand(*batch, -1))
        if middle is not None:
            terms = terms.balanced()
            terms = terms._replace(up=terms.up * middle.unsqueeze(-2))
        return terms.balanced()

    def balanced(self) -> "Factored":
        """The same matrix, with each column of `up` about as large as its row of `down`."""
        excess = _largest(self.up, -2).log2() - _largest(self.down, -1).log2()
        factor = (excess.nan_to_num(0, 0, 0) / 2).round().exp2()
        return self._replace(
            up=self.up / factor.unsqueeze(-2), down=self.down * factor.unsqueeze(-1)
        )

    def times(self, columns: Tensor) -> Tensor:
        return self.up @ (self.down @ columns) + self.diagonal.unsqueeze(-1) * columns

    def magnitudes(self) -> "Factored":
        return Factored(*(part.detach().abs() for part in self))

    def factor_size(self) -> Tensor:
        """A bound on the norm of ``up @ down``, to which its rounding errors are relative."""
        up, down = self.up.detach(), self.down.detach()
        return (vector_norm(up, dim=-2) * vector_norm(down, dim=-1)).sum(-1)

    def lifted(self, positive: bool = False) -> "Factored":
        """The same matrix without small diagonal entries, or with `positive` without negative ones.

        A well-conditioned matrix has no more of them than its factors have columns. Each is raised,
        and one more column of the factors takes the difference away again.
        """
        length, rank = self.up.shape[-2:]
        if min(length, rank) == 0:
            return self
        sizes = self.diagonal.detach().real if positive else self.diagonal.detach().abs()
        sizes, rows = sizes.topk(min(length, rank + 1), largest=False)
        usual = sizes[..., -1] if length > rank else self.factor_size()
        # Where the factors add next to nothing, a small entry is what the matrix really holds.
        coupling = _largest(self.up, -1) * _largest(self.down, -2) * rank
        targets = coupling.gather(-1, rows).minimum(usual.unsqueeze(-1))
        small = sizes < _SMALL * targets
        wanted = small.reshape(-1, small.shape[-1]).any(0).nonzero().squeeze(-1)
        if len(wanted) == 0:
            return self
        rows, targets, small = (part[..., wanted] for part in (rows, targets, small))
        before = self.diagonal.gather(-1, rows)
        after = targets.to(before.dtype).where(small, before)
        units = before.new_zeros(*rows.shape, length).scatter(-1, rows.unsqueeze(-1), 1)
        return Factored(
            torch.cat([self.up, units.mT], -1),
            torch.cat([self.down, units * (before - after).unsqueeze(-1)], -2),
            self.diagonal.scatter(-1, rows, after),
        ).balanced()


def _spectral_radius(matrix: Tensor) -> Tensor:
    """An upper bound for a matrix without negative entries, by the power method."""
    vector = torch.ones_like(matrix[..., :1])
    for _ in range(6):
        vector = matrix @ vector
        vector = (vector / _largest(vector, -2).unsqueeze(-2)).clamp_min(1e-300)
    return _largest(matrix @ vector / vector, -2)


class Woodbury:
    """Factors the small capacitance matrix I + down inv(D) up, or raises LinAlgError."""

    def __init__(self, matrix: Factored) -> None:
        if not all(bool(part.isfinite().all()) for part in matrix):
            raise LinAlgError(
                "lowrank: expected finite factors and a finite diagonal, but they hold inf or NaN"
            )
        self.matrix = matrix
        up, self.down, self.diagonal = matrix.lifted()
        if bool((self.diagonal == 0).any()):
            raise LinAlgError(
                "lowrank: the matrix is singular: it needs a diagonal without zeros, but for as "
                f"many rows as its factors of rank {matrix.up.shape[-1]} can make up for"
            )
        self.up = up / self.diagonal.unsqueeze(-1)
        coupling = self.down @ self.up
        self.capacitance = coupling + identity_like(coupling)
        self._require_regular()

    def _require_regular(self) -> None:
        """This condition number is the same however the scale is shared between the factors."""
        inverse, failed = torch.linalg.inv_ex(self.capacitance.detach())
        sums = self.down.detach().abs() @ self.up.detach().abs()
        condition = _spectral_radius(inverse.abs() @ (sums + identity_like(sums)))
        if bool((condition < _MOST_CONDITION).all() & (failed == 0).all()):
            return
        up, down, _ = self.matrix
        norm = ((up.mH @ up) * (down @ down.mH).mT).sum((-2, -1)).abs().sqrt()
        if bool((norm < 1e-4 * self.matrix.factor_size()).any()):
            raise LinAlgError(
                "lowrank: the terms of A @ B cancel each other, which leaves Woodbury's identity "
                "no digits. Use factors whose columns are independent, as from an SVD"
            )
        raise LinAlgError(
            "lowrank: the matrix is singular, or too close to it for float64: I + B inv(D) A has "
            f"the condition number {condition.nan_to_num(torch.inf, torch.inf).max().item():.3g}"
        )

    def _estimate(self, columns: Tensor) -> Tensor:
        first = columns / self.diagonal.unsqueeze(-1)
        weights = self.down @ first
        # Equal batch dimensions keep torch from reading a matrix as a batch of vectors.
        capacitance = self.capacitance.expand(*weights.shape[:-2], -1, -1)
        return first - self.up @ torch.linalg.solve(capacitance, weights)

    def solve(self, columns: Tensor) -> Tensor:
        """Refines the solution until it is the exact one for terms that differ by rounding."""
        if self.up.dim() == 2 and columns.dim() > 2:  # Or each would factor the matrix again.
            side_by_side = columns.movedim(-2, 0)
            solution = self.solve(side_by_side.flatten(1))
            return solution.reshape(side_by_side.shape).movedim(0, -2).contiguous()
        columns = columns.to(self.up.dtype)
        magnitudes = self.matrix.magnitudes()
        finite = columns.isfinite().all(-2)
        solution = self._estimate(columns)
        previous = torch.inf
        for _ in range(_MOST_REFINEMENTS):
            residual = columns - self.matrix.times(solution)
            size = magnitudes.times(solution.detach().abs()) + columns.detach().abs()
            errors = _largest(residual, -2) / _largest(size, -2).clamp_min(1e-300)
            error = _largest(errors.where(finite, 0).flatten(), 0).item()
            if not 2 * EPS < error < previous / 2:
                break
            solution, previous = solution + self._estimate(residual), error
        # The residual is itself a sum of n + k rounded terms, whose errors may all have one sign.
        if not error <= (64 + sum(self.up.shape[-2:]) / 2) * EPS:
            raise LinAlgError(
                "lowrank: the matrix is too ill-conditioned for Woodbury's identity in float64: "
                f"after refinement the solution's backward error is still {error:.3g}"
            )
        return solution

    def inverse(self, dtype: torch.dtype) -> Factored:
        """In that dtype, or else in the narrowest wider one whose products pass a check.

        The inverse's two terms cancel in the directions that the matrix stretches most. So those
        are tried: the matrix times the rows of `down`, and the inverse times that.
        """
        up = -self.up @ torch.linalg.inv(self.capacitance)
        down = self.down / self.diagonal.unsqueeze(-2)
        # Factors of one size keep both within a narrow dtype's range.
        exact = Factored(up, down, self.diagonal.reciprocal()).balanced()
        tolerance = max(_INVERSE_TOLERANCE, 4 * torch.finfo(dtype).eps)
        with torch.no_grad():
            images = self.matrix.times(self.down.mH)
            sizes = _largest(images, -2).clamp_min(1e-300).unsqueeze(-2)
            probes, answers = images / sizes, self.down.mH / sizes
        for candidate in dict.fromkeys(torch.promote_types(dtype, own) for own in (dtype, *_WIDER)):
            terms = Factored(*(part.to(candidate).contiguous() for part in exact))
            with torch.no_grad(), torch.autocast(up.device.type, enabled=False):
                rounded = probes.to(candidate)
                expected = answers + exact.times(rounded - probes)
                result = matmul(terms.up, terms.down, rounded, diagonal=terms.diagonal)
                errors = _largest(result - expected, -2) / _largest(expected, -2).clamp_min(1e-300)
            error = _largest(errors.flatten(), 0).item()
            if error <= tolerance and all(bool(part.isfinite().all()) for part in terms):
                return terms
        raise LinAlgError(
            "lowrank: the matrix is too ill-conditioned for an inverse in float64: a product with "
            f"it has the relative error {error:.3g}, where {tolerance:.3g} is allowed"
        )

    def logdet(self) -> Tensor:
        sign, magnitude = torch.linalg.slogdet(self.capacitance)
        sign = sign * self.diagonal.sgn().prod(-1)
        return magnitude + self.diagonal.abs().log().sum(-1) + sign.log()
