"""Times the main shapes beside eager PyTorch, torch.compile and the floor. Times are in us."""

import argparse
from pathlib import Path

import report
import scenarios
import torch
from cases import Case, measure
from tqdm import tqdm

f32, bf16 = torch.float32, torch.bfloat16
CASES = [
    Case(5000, 4000, 1000, f32),
    Case(5000, 4000, 1000, bf16),
    *(Case(4096, 4096, k, bf16) for k in (16, 64, 256, 1024)),
    Case(11008, 4096, 2048, bf16),
    Case(100000, 100000, 32, f32),
    Case(4096, 4096, 409, bf16),
    Case(4096, 4096, 1638, bf16),
    Case(11008, 4096, 1492, bf16),
    Case(5000, 4000, 1000, f32, form="AB"),
    Case(4096, 4096, 1024, bf16, form="AB"),
    Case(100000, 100000, 32, f32, form="Bd"),
    Case(5000, 4000, 1000, torch.float64),
    Case(4096, 4096, 16, bf16, 8),
    Case(4096, 4096, 409, bf16, 8),
    Case(4096, 4096, 409, bf16, 8, "c"),
    Case(4096, 4096, 1024, bf16, 8),
    Case(11008, 4096, 2048, bf16, 16),
    Case(5000, 4000, 1000, f32, 4),
    Case(100000, 100000, 15, f32, 11, "Apc"),
    Case(4096, 4096, 16, bf16, 1, "w"),
    Case(4096, 4096, 16, bf16, 16, "w"),
    Case(8, 8, 8, f32, 8, "c", batch=2**20),
    Case(8, 8, 8, bf16, 8, "c", batch=2**20),
    Case(16, 16, 4, f32, 1, "c", batch=2**19),
    Case(4096, 4096, 16, bf16, 1, adapters=1),
    Case(4096, 4096, 16, bf16, 32, adapters=8),
    Case(4096, 4096, 16, bf16, 32, adapters=32),
    Case(11008, 4096, 64, bf16, 64, adapters=8),
    Case(4096, 4096, 16, bf16, 256, adapters=16),
    Case(4096, 4096, 16, bf16, 4096),
    Case(4096, 4096, 16, torch.float16, 4096),
]
COLUMNS = [
    "case",
    "kernel",
    "eager",
    "compiled",
    "inductor",
    "backend",
    "cold",
    "floor",
    "bar",
    "met",
    "fused",
    "warm",
    "eager_timer",
    "timer",
    "timer_met",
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
    rows = []
    for case in tqdm(CASES, desc="shapes"):
        # The other forms have no compiled rival in the bars.
        compiled = not (
            options.no_compile
            or case.form
            or case.adapters
            or case.vectors > 16
            or case.kind == "other"
        )
        rows.append(measure(case, thorough=True, compiled=compiled))
    print(report.table(rows, COLUMNS), end="\n\n")
    report.save(options.json, {"shapes": rows})
    others = {}
    for scenario in tqdm(scenarios.ALL, desc="scenarios"):
        others[scenario.__name__] = scenario()
        tqdm.write(f"{scenario.__doc__}\n{report.table(others[scenario.__name__])}\n")
    report.save(options.json, {"shapes": rows, **others})


if __name__ == "__main__":
    main()
