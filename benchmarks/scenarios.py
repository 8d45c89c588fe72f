"""Uses that are more than one call."""

import functools
from collections.abc import Callable

import lowrank
import timing
import torch
from cases import Case
from report import Row
from torch import Tensor


def training() -> list[Row]:
    """Forward and backward by Timer. The bar is PyTorch's time."""

    def step(function: Callable[..., Tensor], weights: Tensor, *leaves: Tensor) -> None:
        torch.autograd.grad(function(*leaves), leaves, weights)

    rows = []
    for case in (
        Case(5000, 4000, 1000, torch.float32),
        Case(4096, 4096, 16, torch.bfloat16),
        Case(4096, 4096, 16, torch.bfloat16, 8),
        Case(4096, 4096, 16, torch.bfloat16, 4096),
    ):
        leaves = [part.clone().requires_grad_() for part in case.sets()[0]]
        weights = torch.randn_like(case.eager()(*leaves))
        eager, ours = (
            timing.timer_us(step, (f, weights, *leaves)) for f in (case.eager(), case.ours())
        )
        rows.append({"case": str(case), "eager": eager, "lowrank": ours, "met": ours <= eager})
    return rows


def streams() -> list[Row]:
    """Device time a product, for 240 independent ones spread over streams in one graph."""

    def work(inputs: list[tuple[Tensor, ...]], lanes: list[torch.cuda.Stream]) -> None:
        origin = torch.cuda.current_stream()
        for i, lane in enumerate(lanes):
            lane.wait_stream(origin)
            with torch.cuda.stream(lane):
                for operands in inputs[i :: len(lanes)]:
                    lowrank.matmul(*operands)
        for lane in lanes:
            origin.wait_stream(lane)

    rows = []
    for case in (Case(512, 512, 8, torch.float32), Case(4096, 4096, 16, torch.bfloat16)):
        inputs = case.sets()[:240]
        row: Row = {"case": str(case)}
        for count in (1, 2, 4):
            lanes = [torch.cuda.Stream() for _ in range(count)]
            row[f"{count} streams"] = timing.replay_us(
                functools.partial(work, inputs, lanes)
            ) / len(inputs)
        rows.append(row)
    return rows


def prefill() -> list[Row]:
    """Eight sequences of 512 rows, each with its own adapter, by Timer. The bar is a loop's."""

    def loop(A: Tensor, B: Tensor, x: Tensor, y: Tensor, index: Tensor) -> None:
        for i in range(len(x)):
            y[i] += (x[i].to(A.dtype) @ B[i].T @ A[i].T * 2.0).to(y.dtype)

    def ours(A: Tensor, B: Tensor, x: Tensor, y: Tensor, index: Tensor) -> None:
        lowrank.linear(x, A, B, scale=2.0, add=y, index=index, out=y)

    rows = []
    for k, dtype in ((16, torch.bfloat16), (64, torch.bfloat16), (16, torch.float32)):
        A, B = (
            torch.randn(8, *shape, device="cuda", dtype=dtype) / 64
            for shape in ((4096, k), (k, 4096))
        )
        x, y = torch.randn(2, 8, 512, 4096, device="cuda", dtype=torch.bfloat16)
        times = [
            timing.timer_us(f, (A, B, x, y, torch.arange(8, device="cuda"))) for f in (loop, ours)
        ]
        rows.append(
            {
                "case": f"4096, 4096, {k}, {dtype} factors",
                "loop": times[0],
                "lowrank": times[1],
                "met": times[1] <= times[0],
            }
        )
    return rows


def preconditioner() -> list[Row]:
    """One use of inv(D + U U^T) at n = 100000, k = 32, by Timer. The bar is 2.5 x."""
    U, v = torch.randn(100_000, 32, device="cuda"), torch.randn(100_000, device="cuda")
    inverse = lowrank.LowRankMatrix(U, U.T, diagonal=torch.rand_like(v) + 1).inverse()
    eager = timing.timer_us(
        lambda A, B, d: d * v + A @ (B @ v), (inverse.A, inverse.B, inverse.added_diagonal)
    )
    ours = timing.timer_us(inverse.__matmul__, (v,))
    return [{"eager": eager, "lowrank": ours, "speed-up": eager / ours, "met": eager >= 2.5 * ours}]


def host() -> list[Row]:
    """The CPU path by Timer, which should cost what PyTorch's does."""
    rows = []
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        for n, m, k in ((64, 64, 8), (2000, 2000, 100)):
            inputs = [torch.randn(shape, dtype=dtype) for shape in ((n, k), (k, m), (m,))]
            case = Case(n, m, k, dtype)
            eager, ours = (timing.timer_us(f, inputs) for f in (case.eager(), case.ours()))
            rows.append({"case": str(case), "eager": eager, "lowrank": ours})
    return rows


ALL = [training, streams, prefill, preconditioner, host]
