"""Solves (K + noise I) x = y for a Gaussian process by conjugate gradients, with and without the
preconditioner inv(noise I + L L^T), where L is a pivoted Cholesky factor of K."""

import argparse
from collections.abc import Callable

import lowrank
import torch
from torch import Tensor


def pivoted_cholesky(K: Tensor, rank: int) -> Tensor:
    L = K.new_zeros(len(K), rank)
    remaining = K.diagonal().clone()
    for column in range(rank):
        pivot = int(remaining.argmax())
        if remaining[pivot] < 1e-12:
            return L[:, :column]
        L[:, column] = (K[pivot] - L @ L[pivot]) / remaining[pivot].sqrt()
        remaining -= L[:, column] ** 2
    return L


def conjugate_gradients(
    matrix: Tensor, y: Tensor, precondition: Callable[[Tensor], Tensor]
) -> tuple[Tensor, int]:
    x, residual = torch.zeros_like(y), y.clone()
    direction = precondition(residual).clone()
    size = residual @ direction
    steps = 0
    while residual.norm() > 1e-8 * y.norm() and steps < 10 * len(y):
        image = matrix @ direction
        length = size / (direction @ image)
        x += length * direction
        residual -= length * image
        z = precondition(residual)
        size, previous = residual @ z, size
        direction = z + size / previous * direction
        steps += 1
    return x, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4000)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--noise", type=float, default=1e-2)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    points = torch.rand(options.points, 2, device=device, dtype=torch.float64)
    K = torch.exp(-4 * torch.cdist(points, points) ** 2)
    y = torch.sin(6 * points.sum(1)) + 0.1 * torch.randn_like(points[:, 0])

    L = pivoted_cholesky(K, options.rank)
    inverse = lowrank.LowRankMatrix(L, L.T, diagonal=options.noise).inverse()
    K.diagonal().add_(options.noise)
    for label, precondition in (("plain", lambda r: r), ("preconditioned", lambda r: inverse @ r)):
        x, steps = conjugate_gradients(K, y, precondition)
        print(f"{label}: {steps} steps, residual {(K @ x - y).norm() / y.norm():.1e}")


if __name__ == "__main__":
    main()
