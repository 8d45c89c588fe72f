"""``A @ (B @ v)`` as one fused product.

``A`` is (n, k), the up projection, and ``B`` is (k, m), the down projection. LoRA papers and PEFT
use the letters the other way round: ``A`` here is ``lora_B.weight``.
"""

from . import nn, peft
from ._compress import compress, from_pretrained
from ._flops import register_flop_formulas as _register_flop_formulas
from ._functional import (
    explain,
    explain_linear,
    get_schedule,
    linear,
    matmul,
    multiply_low_rank_matrix,
    packed_linear,
    set_schedule,
)
from ._matrix import LowRankMatrix
from ._version import VERSION as __version__

_register_flop_formulas()

__all__ = [
    "LowRankMatrix",
    "__version__",
    "compress",
    "explain",
    "explain_linear",
    "from_pretrained",
    "get_schedule",
    "linear",
    "matmul",
    "multiply_low_rank_matrix",
    "nn",
    "packed_linear",
    "peft",
    "set_schedule",
]
