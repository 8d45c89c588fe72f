"""A LowRankMatrix for SciPy's iterative solvers."""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator

from ._matrix import LowRankMatrix


def to_scipy(matrix: LowRankMatrix) -> LinearOperator:
    if len(matrix.shape) != 2:
        raise ValueError(
            f"lowrank: SciPy takes one matrix (n, m), but this has shape {tuple(matrix.shape)}"
        )
    # NumPy has no bfloat16, and SciPy's solvers no float16.
    dtype = torch.promote_types(matrix.dtype, torch.float32)
    transposed = matrix.mT

    def apply(operator: LowRankMatrix, array: Any) -> Any:
        if np.iscomplexobj(array) and not dtype.is_complex:
            return apply(operator, array.real) + 1j * apply(operator, array.imag)
        # SciPy sends float64 vectors to float32 operators, and read-only or reversed views.
        v = torch.from_numpy(np.array(array, order="C")).to(matrix.device, matrix.dtype)
        with torch.no_grad():
            return (operator @ v).to(dtype).numpy(force=True)

    def forward(array: Any) -> Any:
        return apply(matrix, array)

    def adjoint(array: Any) -> Any:
        return apply(transposed, np.conj(array)).conj()

    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return LinearOperator(
        tuple(matrix.shape),
        matvec=forward,
        matmat=forward,
        rmatvec=adjoint,
        rmatmat=adjoint,
        dtype=numpy_dtype,
    )
