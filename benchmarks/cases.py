"""A problem to time: its inputs, its rivals and its bar."""

import math
from dataclasses import dataclass
from typing import Any

import lowrank
import timing
import torch
from torch import Tensor

SHORT = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.float64: "f64"}
# By kind: the bar is factor x floor + allowance.
FLOOR_BARS = {
    "aligned": (1.05, 1.8),
    "unaligned": (1.15, 2.2),
    "several": (1.15, 2.5),
    "indexed": (1.25, 3.0),
    "small": (1.25, 0.0),
}


@dataclass(frozen=True)
class Case:
    n: int
    m: int
    k: int
    dtype: torch.dtype
    vectors: int = 1
    # Letters: A or B is column-major. c: the vectors are matmul's columns, not linear's rows.
    # d: with `middle` and `diagonal`. w: float32 factors. p: A's columns are padded, as GPyTorch's.
    form: str = ""
    adapters: int = 0
    batch: int = 0

    def __str__(self) -> str:
        counts = {"vectors": self.vectors > 1, "adapters": self.adapters, "batch": self.batch}
        notes = [f"{name}={getattr(self, name)}" for name, shown in counts.items() if shown]
        return " ".join(
            [f"{self.n}, {self.m}, {self.k} {SHORT[self.dtype]}", *notes, self.form]
        ).strip()

    @property
    def factor_dtype(self) -> torch.dtype:
        return torch.float32 if "w" in self.form else self.dtype

    @property
    def in_rows(self) -> bool:
        return "c" not in self.form and (self.vectors > 1 or self.adapters > 0 or "w" in self.form)

    @property
    def size(self) -> int:
        """The bytes that a call must read and write."""
        factors = (self.n + self.m) * self.k * self.factor_dtype.itemsize * max(1, self.adapters)
        others = (self.n + self.m) * self.vectors + (self.n + self.k if "d" in self.form else 0)
        return (factors + others * self.dtype.itemsize) * max(1, self.batch)

    @property
    def kind(self) -> str:
        half = self.factor_dtype.itemsize == 2
        if self.batch:
            return "small" if self.size >= 100e6 else "other"
        if self.adapters:
            covered = (
                half
                and self.k % 8 == 0
                and self.k <= 64
                and self.vectors <= min(256, 16 * self.adapters)
            )
            return "indexed" if covered else "other"
        if self.dtype == torch.float64 or self.vectors > 16:
            return "other"
        if "w" in self.form:
            return "float32"
        if self.vectors == 1:
            lines = (self.n if "A" in self.form else self.k, self.k if "B" in self.form else self.m)
            return (
                "unaligned" if any(line * self.dtype.itemsize % 16 for line in lines) else "aligned"
            )
        return "several" if half or self.vectors <= 4 else "float32" if self.k <= 64 else "other"

    def bar(self, floor: float, eager: float) -> float:
        if self.kind in FLOOR_BARS:
            factor, allowance = FLOOR_BARS[self.kind]
            return factor * floor + allowance
        if self.kind == "float32":
            return eager / 1.5
        return (1.25 if self.dtype == torch.float16 else 1.05) * eager + 0.3

    def sets(self) -> list[tuple[Tensor, ...]]:
        """Random (A, B, x, ...), each tensor starting on 512 bytes as a fresh allocation would."""
        count = timing.sets_for(self.size)

        def many(shape: tuple[int, ...], dtype: torch.dtype, scale: float = 1) -> Tensor:
            stride = -(-math.prod(shape) // 256) * 256
            pool = torch.empty(count, stride, device="cuda", dtype=dtype).normal_(0, scale)
            return pool[:, : math.prod(shape)].unflatten(1, shape)

        batch = (self.batch,) if self.batch else ()
        stack = (self.adapters,) if self.adapters else batch

        def factor(rows: int, cols: int, column_major: bool, padding: int = 0) -> Tensor:
            shape = (cols, rows + padding) if column_major else (rows, cols)
            values = many((*stack, *shape), self.factor_dtype, cols**-0.5)
            return values[..., :rows].mT if column_major else values

        columns = (self.m, self.vectors) if "c" in self.form else (self.m,)
        parts = [
            factor(self.n, self.k, "A" in self.form, 15 if "p" in self.form else 0),
            factor(self.k, self.m, "B" in self.form),
            many((self.vectors, self.m) if self.in_rows else (*batch, *columns), self.dtype),
        ]
        if "d" in self.form:
            parts += [many((self.k,), self.dtype), many((self.n,), self.dtype)]
        if self.adapters:
            index = torch.rand(count, self.vectors, device="cuda").argsort() % self.adapters
            parts.append(index)
        return list(zip(*(part.unbind() for part in parts), strict=True))

    def ours(self) -> Any:
        if self.adapters:
            return lambda A, B, x, index: lowrank.linear(x, A, B, index=index)
        if "d" in self.form:
            return lambda A, B, v, s, d: lowrank.matmul(A, B, v, middle=s, diagonal=d)
        return (lambda A, B, x: lowrank.linear(x, A, B)) if self.in_rows else lowrank.matmul

    def eager(self) -> Any:
        if self.adapters:
            return lambda A, B, x, index: (A[index] @ (B[index] @ x.unsqueeze(-1))).squeeze(-1)
        if "d" in self.form:
            return lambda A, B, v, s, d: A @ (s * (B @ v)) + d * v
        if "w" in self.form:
            return lambda A, B, x: (x.to(A.dtype) @ B.T @ A.T).to(x.dtype)
        return (lambda A, B, x: x @ B.T @ A.T) if self.in_rows else lambda A, B, v: A @ (B @ v)

    def verify(self, inputs: tuple[Tensor, ...]) -> None:
        wide = [part.double() if part.is_floating_point() else part for part in inputs]
        exact, size = (self.eager()(*parts) for parts in (wide, [part.abs() for part in wide]))
        limits = torch.finfo(self.dtype)
        if not bool(
            ((self.ours()(*inputs) - exact).abs() <= 8 * limits.eps * size + limits.tiny).all()
        ):
            raise AssertionError(f"lowrank is wrong for {self}")


def measure(case: Case, thorough: bool, compiled: bool = False) -> dict[str, Any]:
    """One row of results. `thorough` adds warm time, Timer time and the fused schedule."""
    torch.cuda.empty_cache()  # Each graph leaves a pool behind.
    sets = case.sets()
    case.verify(sets[0])
    ours, eager = case.ours(), case.eager()
    A, B, x = sets[0][:3]
    plan = "kernel: indexed" if case.adapters else lowrank.explain(A, B, x.T if case.in_rows else x)
    row: dict[str, Any] = {
        "case": str(case),
        "kind": case.kind,
        "kernel": plan.split()[1],
        "bytes": case.size,
    }
    row |= {
        "cold": timing.graph_us(ours, sets),
        "eager": timing.graph_us(eager, sets),
        "floor": timing.floor_us(case.size),
    }
    row["bar"] = case.bar(row["floor"], row["eager"])
    row["met"] = row["cold"] <= row["bar"]
    if compiled:
        torch.compiler.reset()
        tuned = torch.compile(eager, dynamic=False, options={"coordinate_descent_tuning": True})
        row["compiled"] = timing.graph_us(tuned, sets)
        if case.kind != "small":
            for name, backend in (("inductor", "inductor"), ("backend", "lowrank")):
                torch.compiler.reset()
                function = torch.compile(eager, dynamic=False, backend=backend)
                row[name] = timing.graph_us(function, sets)
    if thorough:
        row["warm"] = timing.graph_us(ours, sets[:1])
        lowrank.set_schedule("fused")
        row["fused"] = timing.graph_us(ours, sets)
        lowrank.set_schedule("auto")
    if thorough and case.size <= 40e6:
        row |= {
            "timer": timing.timer_us(ours, sets[0]),
            "eager_timer": timing.timer_us(eager, sets[0]),
        }
        if case.kind in FLOOR_BARS:
            row["timer_met"] = row["timer"] <= max(row["eager_timer"] / 2.5, row["cold"] + 1)
    return row
