"""Prints seeded random problems of a kernel family for lowrank_tune."""

import argparse
import math
import random
from typing import NamedTuple

FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = range(4)
X_IN_ROWS = 4


class Spec(NamedTuple):
    """As in text.h."""

    n: int
    k: int
    m: int
    vectors: int
    factor_type: int = BFLOAT16
    vector_type: int = BFLOAT16
    layout: int = X_IN_ROWS
    pairs: int = 0
    repeat: int = 1
    weight: int = 0
    add: int = 0
    slices: int = 0


class Draw(random.Random):
    def size(self, least: int, most: int, multiple: int = 1) -> int:
        value = round(math.exp(self.uniform(math.log(least), math.log(most))))
        return -(-value // multiple) * multiple

    def width(self) -> int:
        """Of a layer of a language model."""
        return self.size(700, 15000, self.choice([64, 512, 1024]))

    def gemv(self) -> Spec:
        if self.random() < 0.4:
            k = self.choice([2 ** self.randint(3, 11), self.size(8, 2048, 8), self.size(200, 2048)])
            types = self.choice(
                [(BFLOAT16, BFLOAT16)] * 3 + [(FLOAT32, FLOAT32), (FLOAT32, BFLOAT16)]
            )
            vectors, layout = self.choice([1, self.size(2, 16)]), self.choice([4, 4, 4, 7, 0])
            return Spec(self.width(), k, self.width(), vectors, *types, layout)
        multiple = self.choice([8, 8, 8, 1, 1])
        least, most = self.choice([8, 8, 1000, 2000]), self.choice([30000, 30000, 12000, 200000])
        n, m = self.size(least, most, multiple), self.size(least, most, multiple)
        k = self.size(self.choice([1, 8, 16]), max(16, min(2048, n, m, 2**25 // (n + m))), multiple)
        dtype = self.choice([FLOAT32] * 3 + [BFLOAT16] * 4 + [FLOAT64])
        vectors = self.choice(
            [1, 1, self.size(2, 16), self.size(2, 16 if dtype == BFLOAT16 else 300)]
        )
        layout = self.choice([0, 0, 1, 2, 3]) | self.choice([0, X_IN_ROWS])
        return Spec(n, k, m, vectors, dtype, dtype, layout)

    def adapters(self) -> Spec:
        """For the gemv family, with an index or slices."""
        vectors, slices = self.size(1, 256), self.choice([0, 0, 2, 3])
        pairs = self.size(-(-vectors // 24), min(vectors, 48))
        factors = FLOAT32 if not slices and vectors <= 32 and self.random() < 0.3 else BFLOAT16
        n, k = self.width() // 64 * 48, self.choice([8, 16, 16, 32, 64])
        return Spec(
            n, k, self.width(), vectors, factors, pairs=pairs, add=self.randint(0, 1), slices=slices
        )

    def layer(self) -> Spec:
        vectors = self.choice(
            [self.size(1, 8), self.size(1, 16), self.size(9, 64), self.size(17, 64)]
        )
        pairs = self.choice([0, 0, self.size(1, min(vectors, 16))])
        k, factors = self.choice([8, 16, 16, 32, 64]), self.choice([FLOAT32, BFLOAT16])
        return Spec(self.width(), k, self.width(), vectors, factors, pairs=pairs, weight=1)

    def _with_half_vectors(self, spec: Spec) -> Spec:
        half = self.choice([BFLOAT16, FLOAT16])
        return spec._replace(factor_type=self.choice([half, half, FLOAT32]), vector_type=half)

    def few_rows(self) -> Spec:
        spec = self.adapters()._replace(k=self.choice([8, 16, 16, 24, 32, 32, 48, 64]))
        return self._with_half_vectors(spec._replace(pairs=self.choice([0, *[spec.pairs] * 3])))

    def thin(self) -> Spec:
        vectors = self.size(32, 16384)
        pairs = self.choice([0, self.size(2, min(64, vectors))])
        repeat = self.choice([1, 1, max(1, vectors // max(1, pairs))])
        k = self.choice([8, 16, 16, 32, 64, self.size(2, 64, 2)])
        sizes = self.width(), k, self.width(), vectors
        return self._with_half_vectors(
            Spec(*sizes, pairs=pairs, repeat=repeat, add=self.randint(0, 1))
        )

    def wide(self) -> Spec:
        n, m, half = self.width(), self.width(), self.choice([BFLOAT16, FLOAT16])
        k = self.size(72, min(n, m) // 2, self.choice([1, 8]))
        vectors = self.choice([self.size(17, 128), self.size(17, 128), self.size(3, 600)])
        return Spec(n, k, m, vectors, half, half)

    def many_rows(self) -> Spec:
        n, m = self.width(), self.width()
        if self.random() < 0.3:
            k = self.size(72, min(n, m, 2500), self.choice([1, 8]))
            return Spec(n, k, m, self.size(17, 128))
        vectors = self.size(17, 10000)
        pairs = self.choice([0, self.size(2, 32)])
        repeat = self.choice([1, 1, max(1, vectors // max(1, pairs))])
        k, factors = self.choice([8, 16, 16, 32, 64]), self.choice([FLOAT32, BFLOAT16])
        return Spec(n, k, m, vectors, factors, pairs=pairs, repeat=repeat, add=self.randint(0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "family", choices=["gemv", "adapters", "layer", "few_rows", "thin", "wide", "many_rows"]
    )
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = getattr(Draw(options.seed), options.family)
    for _ in range(options.count):
        print(options.family.replace("adapters", "gemv"), *draw())


if __name__ == "__main__":
    main()
