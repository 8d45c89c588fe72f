from collections.abc import Sequence

from torch import Tensor, device, nn

def matmul(
    A: Tensor,
    B: Tensor,
    v: Tensor,
    middle: Tensor | None,
    diagonal: Tensor | None,
    shift: float | None,
    /,
) -> Tensor: ...
def matmul_out(
    A: Tensor,
    B: Tensor,
    v: Tensor,
    middle: Tensor | None,
    diagonal: Tensor | None,
    shift: float | None,
    out: Tensor,
    /,
) -> None: ...
def linear(
    x: Tensor,
    A: Tensor,
    B: Tensor,
    bias: Tensor | None,
    scale: float,
    scales: Tensor | None,
    add: Tensor | None,
    index: Tensor | None,
    /,
) -> Tensor: ...
def linear_out(
    x: Tensor,
    A: Tensor,
    B: Tensor,
    bias: Tensor | None,
    scale: float,
    scales: Tensor | None,
    add: Tensor | None,
    index: Tensor | None,
    out: Tensor,
    /,
) -> None: ...
def linear_list(
    x: Tensor,
    A: Sequence[Tensor],
    B: Sequence[Tensor],
    slots: Sequence[int],
    pairs: int,
    bias: Tensor | None,
    scale: Sequence[float],
    scales: Tensor | None,
    add: Tensor | None,
    index: Tensor,
    /,
) -> Tensor: ...
def linear_list_out(
    x: Tensor,
    A: Sequence[Tensor],
    B: Sequence[Tensor],
    slots: Sequence[int],
    pairs: int,
    bias: Tensor | None,
    scale: Sequence[float],
    scales: Tensor | None,
    add: Tensor | None,
    index: Tensor,
    out: Tensor,
    /,
) -> None: ...
def lora_forward(
    layer: nn.Module, x: Tensor, names: list[str], index: Tensor | None, /
) -> Tensor | None: ...
def explain(A: Tensor, B: Tensor, v: Tensor, device: device, /) -> str: ...
def set_schedule(schedule: str, /) -> None: ...
def get_schedule() -> str: ...
def note_distributed() -> None: ...
