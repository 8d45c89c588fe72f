"""Uses that are more than the device's time for one call."""

import functools
from collections.abc import Callable

import lowrank
import timing
import torch
from cases import Case, Inputs
from report import Row
from torch import Tensor


def _plain(A: Tensor, B: Tensor, v: Tensor) -> Tensor:
    return A @ (B @ v)


def from_python(inputs: Inputs) -> Row:
    """The eager call by Timer, host included."""
    ways: dict[str, Callable[..., Tensor]] = {"eager": _plain, "lowrank": lowrank.matmul}
    operands = list(inputs.values())
    return {f"{name}, from Python": timing.timer_us(way, operands) for name, way in ways.items()}


def streams() -> list[Row]:
    """Device time a product, for 240 independent ones spread over streams in one graph."""

    def work(case: Case, sets: list[tuple[Inputs]], lanes: list[torch.cuda.Stream]) -> None:
        origin = torch.cuda.current_stream()
        for i, lane in enumerate(lanes):
            lane.wait_stream(origin)
            with torch.cuda.stream(lane):
                for (inputs,) in sets[i :: len(lanes)]:
                    case.ours(inputs)
        for lane in lanes:
            origin.wait_stream(lane)

    rows = []
    for case in (Case(512, 512, 8, torch.float32), Case(4096, 4096, 16, torch.bfloat16)):
        sets = case.sets(240)
        row: Row = {"case": str(case)}
        for count in (1, 2, 4):
            lanes = [torch.cuda.Stream() for _ in range(count)]
            total = timing.replay_us(functools.partial(work, case, sets, lanes))
            row[f"{count} streams"] = total / len(sets)
        rows.append(row)
    return rows


def preconditioner() -> list[Row]:
    """One use of inv(D + U U^T) at n = 100000, k = 32, by Timer."""
    U, v = torch.randn(100_000, 32, device="cuda"), torch.randn(100_000, device="cuda")
    inverse = lowrank.LowRankMatrix(U, U.T, diagonal=torch.rand_like(v) + 1).inverse()
    terms = inverse.A.float(), inverse.B.float(), torch.as_tensor(inverse.added_diagonal).float()
    eager = timing.timer_us(lambda A, B, d: d * v + A @ (B @ v), terms)
    return [{"eager": eager, "lowrank": timing.timer_us(inverse.__matmul__, (v,))}]


def cpu() -> list[Row]:
    """The CPU path, which should cost what PyTorch's does."""
    rows = []
    for case in (Case(64, 64, 8, torch.float32), Case(2000, 2000, 100, torch.float32)):
        (inputs,) = case.sets(1)[0]
        rows.append(
            {"case": str(case)} | from_python({name: part.cpu() for name, part in inputs.items()})
        )
    return rows


ALL = [streams, preconditioner, cpu]
