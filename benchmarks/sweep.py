"""Holds seeded random problems to their bars. Times are cold, in us."""

import argparse
import math
import random
from pathlib import Path

import report
import torch
from cases import SHORT, Case, measure
from tqdm import tqdm

COLUMNS = ["case", "kind", "kernel", "eager", "cold", "floor", "bar"]


def draw_case(draw: random.Random) -> Case:
    def size(least: int, most: int, multiple: int = 1) -> int:
        value = math.exp(draw.uniform(math.log(least), math.log(most)))
        return max(1, round(value / multiple)) * multiple

    # By chance alone, hardly any problem would have aligned rows or one vector.
    multiple = draw.choice([1, 8])
    vectors = 1 if draw.random() < 1 / 3 else size(1, 1024)
    n, m = size(8, 30000, multiple), size(8, 30000, multiple)
    k = size(1, min(2048, n, m), multiple)
    form = draw.choice(["", "A", "B", "AB"]) + (draw.choice(["", "c"]) if vectors > 1 else "")
    return Case(n, m, k, draw.choice(list(SHORT)), vectors, form)


def growth() -> list[report.Row]:
    """The headline problem and one of ten times its bytes."""
    rows = []
    for case in (Case(5000, 4000, 1000, torch.float32), Case(50000, 40000, 1000, torch.float32)):
        inputs = case.sets()[0]
        out = inputs[2].new_empty(case.n)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        case.ours()(*inputs, out=out)
        extra = torch.cuda.max_memory_allocated() - before
        rows.append(measure(case, thorough=False) | {"extra bytes": extra})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="default: a fresh one"
    )
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--json", type=Path, help="where to save the results")
    options = parser.parse_args()
    print(f"{report.hardware()}, seed {options.seed}")
    draw = random.Random(options.seed)
    rows = [measure(draw_case(draw), thorough=False) for _ in tqdm(range(options.count))]
    summary = []
    for kind in [*sorted({row["kind"] for row in rows}), "all"]:
        own = [row for row in rows if kind in (row["kind"], "all")]
        summary.append(
            {
                "kind": kind,
                "problems": len(own),
                "within the bar": sum(row["met"] for row in own),
                "faster than eager": sum(row["cold"] < row["eager"] for row in own),
            }
        )
    worst = sorted(rows, key=lambda row: row["bar"] / row["cold"])[:5]
    grown = growth()
    print(
        report.table(summary),
        report.table(worst, COLUMNS),
        report.table(grown, [*COLUMNS, "extra bytes"]),
        sep="\n\n",
    )
    report.save(
        options.json, {"seed": options.seed, "summary": summary, "growth": grown, "problems": rows}
    )


if __name__ == "__main__":
    main()
