"""Fits the planner's cost model, csrc/lowrank/cost.cpp, to timings from lowrank_tune.

python benchmarks/fit_costs.py problems | build/dev/bin/lowrank_tune > timings
build/dev/bin/lowrank_tune terms < timings | python benchmarks/fit_costs.py fit > cost_weights.inc
"""

import argparse
import math
import random
import sys
from collections import defaultdict

import numpy as np
from scipy.optimize import nnls

MODELS = 9  # As cost_model() counts them.


def print_problems(count: int, seed: int) -> None:
    draw = random.Random(seed)

    def size(least: int, most: int, whole: bool) -> int:
        value = round(math.exp(draw.uniform(math.log(least), math.log(most))))
        return -(-value // 8) * 8 if whole else value

    for _ in range(count):
        whole = draw.random() < 0.6
        least = draw.choice([8, 8, 1000, 2000])
        most = draw.choice([30000, 30000, 12000, 200000])
        n, m = size(least, most, whole), size(least, most, whole)
        k = size(
            draw.choice([1, 8, 16]),
            max(16, min(2048, n, m, 2**25 // (n + m))),
            whole and draw.random() < 0.8,
        )
        factor_type = vector_type = draw.choice([0, 0, 1, 1, 1])
        vectors = draw.choice([1, 1, size(2, 16, False), size(2, 16, False), size(17, 600, False)])
        layout = draw.choice([0, 0, 1, 2, 3]) | draw.choice([0, 4])
        pairs = 0
        if draw.random() < 0.35:  # A layer of a language model.
            n, m = (512 * size(1, 28, False) for _ in range(2))
            k = draw.choice([2 ** draw.randint(3, 11), size(8, 2048, True), size(200, 2048, False)])
            vectors, layout = draw.choice([1, size(2, 16, False)]), draw.choice([4, 4, 4, 7, 0])
            factor_type, vector_type = draw.choice([(1, 1), (1, 1), (1, 1), (0, 0), (0, 1)])
        elif draw.random() < 0.25:
            n, m, k = size(512, 12000, True), size(512, 12000, True), size(8, 64, True)
            vectors, layout = size(1, 512, False), 4
            pairs, vector_type = (
                draw.choice([min(vectors, 48), size(1, min(vectors, 48), False)]),
                1,
            )
        elif draw.random() < 0.15:
            factor_type = vector_type = 3
        print(n, k, m, vectors, factor_type, vector_type, layout, pairs)


def solve(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Least squares without negative weights, by way of the much smaller normal equations."""
    gram = left.T @ left
    root = np.linalg.cholesky(gram + np.diag(1e-6 * gram.diagonal() + 1e-9))
    return nnls(root.T, np.linalg.solve(root, left.T @ right), maxiter=10000)[0]


def fit(problems: list[list[tuple[float, np.ndarray]]]) -> tuple[np.ndarray, list[float]]:
    """Returns the weights, and for each problem how much slower than the best their choice is.

    Only differences within a problem decide a choice, and only those between good plans, so these
    count most. The times themselves count a little, since they are compared with cuBLAS's.
    """
    times = [np.array([time for time, _ in rows]) for rows in problems]
    terms = [np.array([values for _, values in rows]) for rows in problems]
    emphasis = [np.ones(len(t)) for t in times]
    best: tuple[np.ndarray, list[float]] | None = None
    for _ in range(30):
        left, right = [], []
        for t, x, extra in zip(times, terms, emphasis, strict=True):
            weight = extra * (t.min() / t) ** 3 / t.min()
            share = weight**2 / (weight**2).sum()
            left.append((x - 0.9 * share @ x) * weight[:, None])
            right.append((t - 0.9 * share @ t) * weight)
        weights = solve(np.concatenate(left), np.concatenate(right))
        losses = []
        for t, x, extra in zip(times, terms, emphasis, strict=True):
            chosen = int((x @ weights).argmin())
            losses.append(float(t[chosen] / t.min() - 1))
            extra[[chosen, int(t.argmin())]] *= 1 + min(0.3, 3 * losses[-1])
        if best is None or sum(losses) < sum(best[1]):
            best = weights, losses
    assert best is not None
    return best


def print_fit() -> None:
    timings: dict[str, list[tuple[float, np.ndarray]]] = defaultdict(list)
    for line in sys.stdin:
        problem, _, time, _, _, model, terms = (part.strip() for part in line.split("|"))
        # The models compete for a problem, so they are fitted together.
        values = np.outer(np.eye(MODELS)[int(model)], np.array(terms.split(), dtype=float))
        timings[problem].append((float(time), values.ravel()))
    weights, losses = fit(list(timings.values()))
    print("// Written by benchmarks/fit_costs.py: microseconds for each of cost_terms().")
    print(f"// {len(losses)} problems: on average {np.mean(losses):.1%} behind the best.")
    print(f"constexpr std::array<CostTerms, {MODELS}> kCostWeights{{{{")
    for row in weights.reshape(MODELS, -1):
        print(f"    {{{', '.join(f'{w:.4g}' for w in row)}}},")
    print("}};")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["problems", "fit"])
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.step == "problems":
        print_problems(options.count, options.seed)
    else:
        print_fit()


if __name__ == "__main__":
    main()
