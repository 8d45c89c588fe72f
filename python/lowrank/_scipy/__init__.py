"""A LowRankMatrix for SciPy's iterative solvers."""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator

from .._matrix import LowRankMatrix


def to_scipy(matrix: LowRankMatrix) -> LinearOperator:
    if len(matrix.shape) != 2:
        raise ValueError(
            f"lowrank: SciPy takes one matrix (n, m), but this has shape {tuple(matrix.shape)}"
        )
    # NumPy has no bfloat16, and SciPy's solvers no float16. They send fractions to any operator.
    is_integral = not (matrix.dtype.is_floating_point or matrix.dtype.is_complex)
    dtype = torch.promote_types(matrix.dtype, torch.float64 if is_integral else torch.float32)
    transposed = matrix.mT

    def apply(operator: LowRankMatrix, array: Any) -> Any:
        if np.iscomplexobj(array) and not dtype.is_complex:
            return apply(operator, array.real) + 1j * apply(operator, array.imag)
        # SciPy sends read-only or reversed views, and float64 vectors to float32 operators. A power
        # of 2 brings each into float32's range.
        scale = np.ldexp(1.0, np.frexp(np.abs(array).max(0, initial=0))[1] - 1)
        v = torch.from_numpy(np.array(array / scale, order="C")).to(matrix.device, dtype)
        with torch.no_grad():
            y = ((operator if matrix.dtype == dtype else operator.to(dtype)) @ v).numpy(force=True)
        return (y * scale).astype(np.result_type(y, array), copy=False)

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
