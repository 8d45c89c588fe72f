"""Times the main shapes beside eager PyTorch, torch.compile and the floor. Times are in us."""

import argparse
import functools
from pathlib import Path
from typing import Any

import bars
import report
import scenarios
import timing
import torch
from cases import Case
from tqdm import tqdm

f32, bf16 = torch.float32, torch.bfloat16
lora = functools.partial(Case, 4096, 4096, 16, bf16)
qkv = functools.partial(Case, 6144, 4096, 16, bf16, 32, adapters=8, slices=(4096, 1024, 1024))
TABLES = {
    "one vector": [
        Case(5000, 4000, 1000, f32),
        Case(5000, 4000, 1000, bf16),
        *(Case(4096, 4096, k, bf16) for k in (16, 64, 256, 1024, 409, 1638)),
        Case(11008, 4096, 2048, bf16),
        Case(11008, 4096, 1492, bf16),
        Case(100000, 100000, 32, f32),
    ],
    "other layouts and a few vectors": [
        Case(5000, 4000, 1000, f32, column_major="AB"),
        Case(4096, 4096, 1024, bf16, column_major="AB"),
        Case(100000, 100000, 32, f32, column_major="B", diagonals=True),
        Case(5000, 4000, 1000, torch.float64),
        lora(8),
        Case(4096, 4096, 409, bf16, 8),
        Case(4096, 4096, 409, bf16, 8, in_columns=True),
        Case(4096, 4096, 1024, bf16, 8),
        Case(11008, 4096, 2048, bf16, 16),
        Case(5000, 4000, 1000, f32, 4),
        Case(100000, 100000, 15, f32, 11, "A", padding=15, in_columns=True),
        lora(1, float32_factors=True),
        lora(16, float32_factors=True),
        Case(8, 8, 8, f32, 8, in_columns=True, batch=2**20),
        Case(8, 8, 8, bf16, 8, in_columns=True, batch=2**20),
        Case(16, 16, 4, f32, in_columns=True, batch=2**19),
    ],
    "adapters": [
        lora(1, adapters=1, add=True),
        lora(32, adapters=8, add=True),
        lora(32, adapters=32),
        Case(11008, 4096, 64, bf16, 64, adapters=8),
        lora(256, adapters=16, add=True),
        lora(1024, adapters=8, add=True),
        lora(4096, adapters=8, add=True),
        Case(4096, 4096, 64, bf16, 4096, adapters=8, add=True),
        qkv(add=True),
        lora(4096),
        Case(4096, 4096, 64, bf16, 4096),
        Case(4096, 4096, 16, torch.float16, 4096),
        lora(2048, float32_factors=True, add=True),
    ],
    "whole layers": [
        *(lora(rows, weight=True) for rows in (1, 8, 32, 64)),
        lora(32, adapters=8, weight=True),
        Case(1024, 4096, 16, bf16, 8, weight=True),
        Case(14336, 4096, 16, bf16, 8, weight=True),
        Case(4096, 14336, 16, bf16, 1, weight=True),
        qkv(weight=True),
        lora(4096, adapters=8, weight=True),
    ],
    "4-bit layers": [
        Case(n, m, 16, bf16, rows, weight=True, quantized=True)
        for n, m in ((4096, 4096), (14336, 4096), (4096, 14336))
        for rows in (1, 8, 32)
    ],
    "bottlenecks": [
        *(
            Case(10240, 10240, 320, bf16, rows, activation="silu", gate=gate)
            for gate in (False, True)
            for rows in (1, 8, 32)
        ),
        Case(3072, 7168, 1536, bf16, 8, norm=True),
    ],
    "training": [
        lora(8192, weight=True, backward=True),
        lora(8192, weight=True, backward=True, dropout=0.1),
        lora(8192, weight=True, backward=True, float32_factors=True),
        Case(4096, 4096, 16, torch.float16, 8192, weight=True, backward=True),
        Case(4096, 4096, 64, bf16, 8192, weight=True, backward=True),
        lora(4096, adapters=8, backward=True),
        lora(4096, adapters=1024, backward=True),
    ],
}
ROWS = [1, 2, 4, 8, 16, 17, 32, 64, 128, 129, 256, 512, 1024, 2048, 4096, 8192, 16384]


def measure(table: str, case: Case, compiles: bool) -> report.Row:
    row = bars.measure(case)
    if table not in ("one vector", "bottlenecks"):
        return row
    sets = case.sets()
    if compiles:  # The better of Inductor's default and its tuned kernels.
        times = []
        for tunes in (False, True):
            torch.compiler.reset()
            options: Any = {"coordinate_descent_tuning": tunes}
            times.append(
                timing.graph_us(torch.compile(case.eager, dynamic=False, options=options), sets)
            )
        row["compiled"] = min(times)
    return row if case.is_bottleneck else row | scenarios.from_python(sets[0][0])


def by_rows(rank: int) -> list[report.Row]:
    return [{"rows": rows} | bars.measure(Case(4096, 4096, rank, bf16, rows)) for rows in ROWS]


def by_rows_and_ranks() -> list[report.Row]:
    """A whole layer of 4096 x 4096, with one adapter and with eight."""
    return [
        {"rows": rows, "adapters": max(1, used), "rank": k}
        | bars.measure(Case(4096, 4096, k, bf16, rows, adapters=used, weight=True))
        for used in (0, 8)
        for rows in (8, 64, 96, 256, 1024, 4096)
        for k in (16, 64, 128, 256)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to save the results")
    parser.add_argument(
        "--no-compile",
        action="store_true",
        help="leave out torch.compile, which takes most of the time",
    )
    options = parser.parse_args()
    print(report.hardware())
    results = {}

    def add(title: str, rows: list[report.Row]) -> None:
        results[title] = rows
        print(f"{title}\n{report.table(rows)}\n", flush=True)
        report.save(options.json, results)

    for title, cases in TABLES.items():
        add(
            title,
            [
                measure(title, case, not options.no_compile)
                for case in tqdm(cases, title, leave=False)
            ],
        )
    for rank in (16, 1638):
        add(f"rank {rank} by rows", by_rows(rank))
    add("any layer", by_rows_and_ranks())
    for scenario in scenarios.ALL:
        add(scenario.__name__, scenario())


if __name__ == "__main__":
    main()
