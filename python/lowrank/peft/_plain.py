"""The rule for when a call is fused: only if it is known to be the plain one.

PEFT's own code serves all others. is_plain_call() judges the call's surroundings, and
csrc/python/lora.cpp the layer's modules.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from transformers.pytorch_utils import Conv1D

# The modes of `with torch.device(...)` and of torch.export, which change no arithmetic.
_HARMLESS_MODES = ("torch.utils._device", "torch.fx.", "torch._export.")
_TRACED_TENSORS = ("FakeTensor", "FunctionalTensor")


def unpatched(kind: type) -> Any:
    """A class's forward, or None if it is not the one that its own module defined."""
    forward = kind.__dict__["forward"]
    return (
        forward if getattr(forward, "__globals__", {}).get("__name__") == kind.__module__ else None
    )


_LINEAR, _CONV1D, _DROPOUT, _IDENTITY = map(unpatched, (nn.Linear, Conv1D, nn.Dropout, nn.Identity))


def is_plain_call(x: Any) -> bool:
    """Whether nothing outside the layer could notice, or change, what its modules compute."""
    if (
        F.linear is not torch._C._nn.linear
        or nn.Linear.forward is not _LINEAR
        or Conv1D.forward is not _CONV1D
        or nn.Dropout.forward is not _DROPOUT
        or nn.Identity.forward is not _IDENTITY
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return False
    if torch._C._is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():
            if not type(mode).__module__.startswith(_HARMLESS_MODES):
                return False
    if is_compiling():
        plain = type(x) in (Tensor, nn.Parameter) or type(x).__name__ in _TRACED_TENSORS
    else:
        plain = type(x) in (Tensor, nn.Parameter) and not torch._C._len_torch_dispatch_stack()
    return plain and not x.is_nested and x.layout is torch.strided
