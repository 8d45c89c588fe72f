"""Exact, differentiable square roots of a symmetric low-rank matrix plus a diagonal."""

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor
from torch.linalg import matrix_norm, vector_norm

from .._woodbury import EPS, Factored, identity_like


def is_symmetric(matrix: Factored, dtype: torch.dtype) -> bool:
    """Up to the rounding of factors of that dtype, by two fixed random vectors."""
    up, down, _ = (part.detach() for part in matrix)
    if up.shape[-2] != down.shape[-1]:
        return False
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(up.shape[-2], 2, generator=generator, device="cpu").to(up)
    difference = matrix_norm(up @ (down @ probes) - down.mT @ (up.mT @ probes))
    return bool((difference <= 64 * torch.finfo(dtype).eps * matrix.factor_size()).all())


def symmetrized(matrix: Factored) -> Factored:
    """The same symmetric matrix, with a symmetric gradient as an eigendecomposition has."""
    up, down, diagonal = matrix
    return Factored(torch.cat([up, down.mT], -1) / 2, torch.cat([down, up.mT], -2), diagonal)


def square_roots(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """The principal root and its inverse, or None unless all eigenvalues are positive.

    Denman and Beavers's iteration takes a matrix that is not symmetric, and unlike an
    eigendecomposition it has a gradient where eigenvalues repeat.
    """
    root, inverse = matrix, identity_like(matrix).expand_as(matrix)
    converged = False
    for _ in range(80):
        inverses, failed = torch.linalg.inv_ex(torch.stack([inverse, root]))
        if bool(failed.any()):
            return None
        root, inverse = (root + inverses[0]) / 2, (inverse + inverses[1]) / 2
        if converged:  # The step after that doubles the digits, and settles the gradient.
            return root, inverse
        converged = bool((matrix_norm(root @ inverse - identity_like(root)) < 1e-6).all())
    return None


def definite_root(matrix: Factored, inverse: bool) -> Factored | None:
    """R with R R^T = M or inv(M), in O(n k^2). None unless M is positive definite.

    With M = S (I + U V) S and S^2 = D, a function f of I + U V is I + U g(V U) V, where
    g(z) = (f(1 + z) - 1) / z.
    """
    up, down, diagonal = matrix.lifted(positive=True)
    if not bool((diagonal > 0).all()):
        return None
    scale = diagonal.sqrt()
    up, down = up / scale.unsqueeze(-1), down / scale.unsqueeze(-2)
    coupling = down @ up
    capacitance = coupling + identity_like(coupling)
    roots = square_roots(capacitance)
    if roots is None:
        return None
    root = roots[0]
    divisor = -root - capacitance if inverse else root + identity_like(root)
    outer = scale.reciprocal() if inverse else scale
    return Factored(outer.unsqueeze(-1) * up @ torch.linalg.inv(divisor), down, outer).balanced()


def with_leading_factors(root: Factored) -> Factored:
    """Another root of the same matrix, whose first k columns are the directions of the factors.

    An inverse is tiny in those directions and large in all others. With a symmetric root, a product
    would find the tiny part as a difference of large terms, which float32 loses. This one is that
    root times a reflection, which exchanges those directions with the first k unit vectors.
    """
    with torch.no_grad():
        basis = torch.linalg.qr(root.down.mT).Q
        length, rank = basis.shape[-2:]
        units, cosines, turn = torch.linalg.svd(basis[..., :rank, :])
        halfway = basis @ turn.mT + torch.nn.functional.pad(units, (0, 0, 0, length - rank))
        normals = halfway / (2 + 2 * cosines).sqrt().unsqueeze(-2)
    return Factored(
        torch.cat([root.up, -2 * root.times(normals)], -1),
        torch.cat([root.down, normals.mT], -2),
        root.diagonal,
    )


def thin_root(up: Tensor, down: Tensor, dtype: torch.dtype) -> Tensor:
    """R with R R^T = up @ down, which may be singular. R has no more columns than `up`.

    For the eigenvectors V that span the matrix's range, M = (M V) inv(V^T M V) (M V)^T.
    """
    with torch.no_grad():
        basis = torch.linalg.qr(up).Q
        values, vectors = torch.linalg.eigh((basis.mT @ up) @ (down @ basis))
        size = vector_norm(values, dim=-1, keepdim=True)
        if bool((values < -16 * torch.finfo(dtype).eps * size).any()):
            raise NotPSDError(
                "lowrank: a root needs a positive semidefinite matrix, but this one has the "
                f"eigenvalue {values.min().item():.3g}"
            )
        in_range = values > 64 * EPS * size
        basis = basis @ vectors * in_range.unsqueeze(-2)
    image = up @ (down @ basis)
    core = basis.mT @ image
    lower = torch.linalg.cholesky((core + core.mT) / 2 + torch.diag_embed(~in_range))
    return torch.linalg.solve_triangular(lower.mT, image, upper=True, left=False)
