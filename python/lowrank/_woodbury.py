"""Woodbury's identity for D + A diag(middle) B. All of it is in float64: float32 leaves a residual
of the order of 1 once D is 1e-4 of the low-rank part."""

import torch
from torch import Tensor


class Woodbury:
    """Factors the k x k capacitance matrix I + B inv(D) A diag(middle)."""

    def __init__(self, A: Tensor, B: Tensor, middle: Tensor | None, diagonal: Tensor) -> None:
        wide = torch.promote_types(A.dtype, torch.float64)
        self.diagonal = diagonal.to(wide)
        if bool((self.diagonal == 0).any()):
            raise torch.linalg.LinAlgError(
                "lowrank: Woodbury's identity needs a diagonal without zeros, "
                "but diagonal is singular"
            )
        self.down = B.to(wide)
        self.up = A.to(wide) / self.diagonal.unsqueeze(-1)
        if middle is not None:
            self.up = self.up * middle.unsqueeze(-2)
        rank = A.shape[-1]
        coupling = self.down @ self.up
        self.capacitance = coupling + torch.eye(rank, dtype=wide, device=A.device)
        if rank > 0:
            self._require_regular(coupling.detach(), rank)

    def _require_regular(self, coupling: Tensor, rank: int) -> None:
        if not bool(coupling.isfinite().all()):
            raise torch.linalg.LinAlgError(
                "lowrank: expected finite factors, but they hold inf or NaN"
            )
        smallest = torch.linalg.svdvals(self.capacitance.detach())[..., -1]
        rounding = (
            4 * rank * torch.finfo(torch.float64).eps * (1 + torch.linalg.matrix_norm(coupling))
        )
        if bool((smallest <= rounding).any()):
            raise torch.linalg.LinAlgError(
                "lowrank: the matrix is singular: the smallest singular value of I + B inv(D) A "
                f"is {smallest.min().item():.3g}"
            )

    def solve(self, columns: Tensor) -> Tensor:
        first = columns.to(self.up.dtype) / self.diagonal.unsqueeze(-1)
        weights = self.down @ first
        # Equal batch dimensions keep torch from reading a matrix as a batch of vectors.
        capacitance = self.capacitance.expand(
            *torch.broadcast_shapes(self.capacitance.shape[:-2], weights.shape[:-2]), -1, -1
        )
        return first - self.up @ torch.linalg.solve(
            capacitance, weights.expand(*capacitance.shape[:-1], -1)
        )

    def inverse(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns A, B and the diagonal of the inverse."""
        up = -self.up @ torch.linalg.inv(self.capacitance)
        down = self.down / self.diagonal.unsqueeze(-2)
        # Factors of one size keep both within a narrow dtype's range.
        up_size = torch.linalg.vector_norm(up.detach(), dim=-2)
        down_size = torch.linalg.vector_norm(down.detach(), dim=-1)
        balance = (down_size / up_size).sqrt().where((up_size > 0) & (down_size > 0), 1)
        return up * balance.unsqueeze(-2), down / balance.unsqueeze(-1), self.diagonal.reciprocal()

    def logdet(self) -> Tensor:
        sign, magnitude = torch.linalg.slogdet(self.capacitance)
        sign = sign * self.diagonal.sgn().prod(-1)
        return magnitude + self.diagonal.abs().log().sum(-1) + sign.log()
