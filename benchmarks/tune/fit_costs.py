"""Fits the weights of csrc/lowrank/kernels/gemv/cost.h to timings from lowrank_tune.

It writes sm90_weights.inc beside that file, and says how far behind the best timed tiles the
model's choices are, on problems that the fit has not seen.
"""

import argparse
import lzma
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

ROOT = Path(__file__).resolve().parents[2]
GEMV = ROOT / "csrc/lowrank/kernels/gemv"
FOLDS = 4


class Problem(NamedTuple):
    """With an entry for each config that was timed. Times are in microseconds."""

    times: np.ndarray
    for_factors: np.ndarray  # The part of the model that has no weight.
    features: np.ndarray

    def loss(self, weights: np.ndarray) -> float:
        return float(self.times[(self.features @ weights).argmin()] / self.times.min() - 1)


def read_problems(timings: Path, tuner: Path) -> list[Problem]:
    text = lzma.decompress(timings.read_bytes())
    lines = subprocess.run([tuner, "features"], input=text, capture_output=True, check=True).stdout
    tables: list[list[list[str]]] = []
    for line in lines.decode().splitlines():
        config, _, features = line.partition("|")
        if line.startswith("gemv"):
            tables.append([])
        elif features:
            tables[-1].append([config.split()[-1], *features.split()])
    arrays = [np.array(table, dtype=float) for table in tables if len(table) > 1]
    return [Problem(array[:, 0], array[:, 1], array[:, 2:]) for array in arrays]


def fit(problems: list[Problem]) -> np.ndarray:
    """Least squares without negative weights.

    Only differences within a problem decide a choice, and only those between good configs, so these
    count most. The times themselves count a little, since they are compared with cuBLAS's.
    """
    rows = []
    for times, for_factors, features in problems:
        emphasis = (times.min() / times) ** 3 / times.min()
        table = np.column_stack([features, times - for_factors])
        rows.append((table - 0.85 * np.average(table, 0, emphasis**2)) * emphasis[:, None])
    table = np.concatenate(rows)
    return nnls(table[:, :-1], table[:, -1])[0]


def held_out_loss(problems: list[Problem]) -> float:
    losses = []
    for fold in range(FOLDS):
        weights = fit([own for i, own in enumerate(problems) if i % FOLDS != fold])
        losses += [own.loss(weights) for own in problems[fold::FOLDS]]
    return float(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="to fit to, compressed with xz")
    parser.add_argument("others", type=Path, nargs="*", help="to check the weights on")
    parser.add_argument("--tuner", type=Path, default=ROOT / "build/dev/bin/lowrank_tune")
    options = parser.parse_args()
    problems = read_problems(options.timings, options.tuner)
    weights = fit(problems)
    names = re.findall(r"^  (k\w+),", (GEMV / "cost.h").read_text(), re.MULTILINE)[:-1]
    lines = [
        "// Written by benchmarks/tune/fit_costs.py.",
        "constexpr CostFeatures kSm90Weights{",
        *(
            f"    {f'{weight:.3g},':10} // {name}"
            for name, weight in zip(names, weights, strict=True)
        ),
        "};",
    ]
    (GEMV / "sm90_weights.inc").write_text("\n".join(lines) + "\n")
    print(f"{options.timings}: {len(problems)} problems, {held_out_loss(problems):.1%} behind")
    for path in options.others:
        losses = [own.loss(weights) for own in read_problems(path, options.tuner)]
        print(f"{path}: {len(losses)} problems, {np.mean(losses):.1%} behind")


if __name__ == "__main__":
    main()
