"""Seeded random calls against float64, forward and backward. `make fuzz` runs many more."""

import functools
import math
import os
import random

import lowrank
import pytest
import torch
from lowrank._functional import summed_linear
from support import (
    DTYPES,
    HALVES,
    embedded,
    plain_bottleneck,
    plain_linear,
    plain_matmul,
    plain_packed,
    plain_summed,
    plain_values,
    stale_nan,
    wide,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

CASES = int(os.environ.get("LOWRANK_TEST_CASES", "300"))
SEED = int(os.environ.get("LOWRANK_TEST_SEED", "0"))
PARTS = 4
# The sizes at which the planners change their kernels, their tiles or their number of launches.
LIMITS = {
    "rows": [1, 16, 64, 128, 256, 256, 1024, 4096],
    "rank": [8, 16, 32, 64, 128],
    "run": [16, 256, 512],
    "pairs": [1, 8, 16, 32, 32, 64, 256, 511],
    "slices": [1, 8],
}
GUARD = 2048  # Elements.


class Draw(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device
        self.dtype = self.choice([*DTYPES, *HALVES])
        self.tidy = self.random() < 0.5  # Only such operands reach the quickest kernels.
        self.most = 700 if device == "cuda" else 40
        self.is_at_limits = self.random() < 0.4
        if self.is_at_limits:  # All else is then small.
            self.most = 24

    def count(self, what, usual):
        """`usual`, or else a limit, a neighbour of it or a good deal more."""
        if not self.is_at_limits:
            return usual
        limit, step = self.choice(LIMITS[what]), 8 if what == "rank" and self.tidy else 1
        return max(1, limit + step * self.choice([-1, 0, 1, 1, limit // 4 // step]))

    def size(self, most):
        if self.random() < 0.02:
            return 0
        value = round(math.exp(self.uniform(0, math.log(most))))
        return -(-value // 8) * 8 if self.tidy else value

    def maybe(self, make):
        return make() if self.random() < 0.4 else None

    def tensor(self, *shape, dtype=None):
        values = torch.randn(shape, device=self.device, dtype=dtype or self.dtype) / 4
        if self.tidy or not shape:
            return values
        offset, padding = (self.choice([0, 0, 1, 3, 8]) for _ in range(2))
        return embedded(values, offset, padding, self.choice([1] * 9 + [2]), self.random() < 0.3)

    def spoil(self, tensor, dim):
        """One element of one row or column becomes NaN or inf."""
        if tensor.numel() > 0 and self.random() < 0.3:
            line = tensor.movedim(dim, -1)[
                tuple(self.randrange(size) for size in tensor.movedim(dim, -1).shape[:-1])
            ]
            line[self.randrange(len(line))] = self.choice([math.nan, math.inf, -math.inf])
        return tensor

    def matmul(self):
        n, k, m = self.size(self.most), self.size(100), self.size(self.most)
        n = m if self.random() < 0.3 else n
        batch = self.choice([(), (), (3,), (2, 3)])

        def batched(*shape):
            return self.tensor(*self.choice([(), batch, batch]), *shape)

        v = self.tensor(m) if self.random() < 0.3 else batched(m, self.size(self.most // 2))
        operands = {"A": batched(n, k), "B": batched(k, m), "v": self.spoil(v, -min(v.dim(), 2))}
        operands["middle"] = self.maybe(lambda: batched(k))
        operands["diagonal"] = self.maybe(lambda: batched(n)) if n == m else None
        return lowrank.matmul, plain_matmul, operands

    def quantized(self, n, m):
        """Random codes, in any of the formats."""
        block, group = 2 ** self.choice([3, 5, 6, 6, 6, 7, 12]), self.choice([2, 256])
        blocks = -(-n * m // block)

        def floats(*shape):
            return torch.rand(shape, device=self.device) + 0.1

        def codes(count):
            return torch.randint(256, (count,), device=self.device, dtype=torch.uint8)

        weight = lowrank.Weight4bit(
            codes(-(-n * m // 2)), floats(16) - 0.6, floats(blocks), (n, m), block, self.dtype
        )
        if self.random() < 0.5:
            weight.scales, weight.scale_table = codes(blocks), floats(256)
            weight.group_scales, weight.group_size = floats(-(-blocks // group)), group
            weight.offset = floats().to(self.choice([torch.float32, torch.bfloat16]))
        return weight

    def bottleneck(self):
        n, m, k = self.size(self.most), self.size(self.most), 1 + self.count("rank", self.size(400))
        k -= self.tidy and k > 1
        rows = self.choice([(), (self.count("rows", self.size(90)),), (3, self.size(20))])
        dtype = self.choice(
            [self.dtype, self.dtype, torch.promote_types(self.dtype, torch.float32)]
        )
        return {
            "x": self.tensor(*rows, m),
            "A": self.tensor(n, k, dtype=dtype),
            "B": self.tensor(k, m, dtype=dtype),
            "bias": self.maybe(lambda: self.tensor(n)),
            "add": self.maybe(lambda: self.tensor(*rows, n)),
            "activation": self.choice([None, "relu", "gelu", "silu", "tanh", "sigmoid"]),
            "inner_scale": self.choice([1.0, -0.25]),
            "inner_bias": self.maybe(lambda: self.tensor(k, dtype=dtype)),
            "norm_weight": self.maybe(lambda: self.tensor(k)),
            "eps": 0.1,
        }

    def linear(self):
        form = self.choice(["plain", "stack", "list", "packed", "packed stacks", "summed"])
        is_quantized = self.random() < 0.2
        n, m, pairs = (
            self.size(self.most),
            self.size(self.most),
            self.count("pairs", self.randint(1, self.choice([4, 40]))),
        )
        m += -m % 32 * (is_quantized and self.tidy)
        count = self.count("rows", self.size(self.most))
        run = self.count("run", self.size(90))
        rows = self.choice([(), (count,), (count,), (count,), (3, run)])
        factor_dtype = (
            self.choice([self.dtype, torch.float32]) if self.dtype in HALVES else self.dtype
        )

        most_rank = self.count("rank", 200)

        def pair(width, *stack):
            k = min(most_rank, self.count("rank", self.size(self.choice([64, 64, 200]))))
            return [
                self.tensor(*stack, *shape, dtype=factor_dtype) for shape in ((width, k), (k, m))
            ]

        if form == "list":
            entries = [
                pair(n),
                *([None, None] if self.random() < 0.2 else pair(n) for _ in range(pairs - 1)),
            ]
            self.shuffle(entries)
        elif form == "summed":
            entries = [pair(n) for _ in range(self.count("slices", self.randint(2, 4)))]
        elif form.startswith("packed"):
            slices = self.count("slices", self.randint(1, self.choice([3, 10])))
            widths = [self.size(self.most) for _ in range(slices)]
            entries, n = (
                [pair(width, *[pairs] * ("stack" in form)) for width in widths],
                sum(widths),
            )
        A, B = (
            pair(n, *[pairs] * (form == "stack"))
            if form in ("plain", "stack")
            else map(list, zip(*entries, strict=True))
        )
        operands = {
            "x": self.spoil(self.tensor(*rows, m), -1),
            "A": A,
            "B": B,
            "scale": self.choice([1.0, -0.5]),
        }
        for name, shape in (("bias", (n,)), ("add", (*rows, n)), ("weight", (n, m))):
            operands[name] = self.maybe(lambda shape=shape: self.tensor(*shape))
        if is_quantized:
            operands["weight"] = self.quantized(n, m)
        if form == "summed":
            operands["scale"] = [self.choice([0.75, 0.75, 2.0]) for _ in A]
            return summed_linear, plain_summed, operands
        if "stack" in form and self.random() < 0.3:
            shape = self.choice([(pairs,), (len(A), pairs)]) if "packed" in form else (pairs,)
            ranks = torch.randint(-1, most_rank // 2 + 2, shape, device=self.device)
            # A pair that is not read at all need not pass on a NaN of x.
            operands["ranks"] = (ranks if operands["x"].isfinite().all() else ranks.clamp(1)).int()
        if form not in ("plain", "packed"):
            shape, dtype = (
                rows[: self.randint(min(1, len(rows)), len(rows))],
                self.choice([torch.int32, torch.int64]),
            )
            operands["index"] = torch.randint(-1, pairs, shape, device=self.device, dtype=dtype)
            if self.random() < 0.3:
                operands["scale"] = [self.choice([0.5, 2.0]) for _ in range(pairs)]
        if form.startswith("packed"):
            return lowrank.packed_linear, plain_packed, operands
        return lowrank.linear, plain_linear, operands


def evaluate(function, operands, wanted, gradient):
    """The result, and the gradients for the floating-point tensors that are wanted."""
    flags = iter(wanted)
    operands = tree_map_only(
        torch.Tensor,
        lambda own: own.detach().requires_grad_(next(flags) and own.is_floating_point()),
        operands,
    )
    leaves = [own for own in tree_leaves(operands) if getattr(own, "requires_grad", False)]
    y = function(**operands)
    if not leaves:
        return [y]
    if not y.requires_grad:
        return [y, *map(torch.zeros_like, leaves)]
    return [
        y.detach(),
        *torch.autograd.grad(y, leaves, gradient(y), allow_unused=True, materialize_grads=True),
    ]


def check_guard_bands(function, operands, like):
    """A call with `out` writes all of it, and nothing beside it or beside its workspace."""
    band = like.new_full((like.numel() + 2 * GUARD,), 7)
    out = band[GUARD:-GUARD].view(like.shape).fill_(math.nan)
    # The allocator takes workspaces from the holes between these.
    fences = [like.new_full((size,), 7) for size in (256, 1024, 4096, 32768) for _ in range(8)][::2]
    function(**operands, out=out)
    assert bool((torch.cat([band[:GUARD], band[-GUARD:], *fences]) == 7).all()), "a stray write"
    return out


def assert_same_bits(with_gradients, without):
    torch.testing.assert_close(with_gradients, without, rtol=0, atol=0, equal_nan=True)


def check_call(seed, device):
    draw = Draw(seed, device)
    ours, plain, operands = draw.matmul() if draw.random() < 0.3 else draw.linear()
    is_summed, constants = ours is summed_linear, {}
    if isinstance(operands.get("weight"), lowrank.Weight4bit):
        constants = {"weight": plain_values(operands["weight"])}
    is_matmul = ours is lowrank.matmul
    if constants:
        ours = functools.partial(ours, weight=operands.pop("weight"))
    share = draw.choice([0, 0.5, 1])
    wanted = [draw.random() < share for _ in tree_leaves(operands)]
    dy = draw.tensor(*ours(**operands).shape)
    if not is_matmul:
        draw.spoil(dy, -1)

    def reference(change):
        def widened(value):
            is_float = getattr(value, "is_floating_point", bool)()
            return (
                change(value.double())
                if is_float
                else change(value)
                if isinstance(value, float)
                else value
            )

        function = functools.partial(plain, **tree_map(widened, constants))
        return evaluate(function, tree_map(widened, operands), wanted, lambda _: widened(dy))

    stale_nan(device)
    results = evaluate(ours, operands, wanted, lambda _: dy)
    assert results[0].dtype == draw.dtype and results[0].is_contiguous()
    limits = torch.finfo(draw.dtype)
    checks = list(zip(results, reference(lambda own: own), reference(abs), strict=True))
    if not is_summed:
        checks.append((check_guard_bands(ours, operands, results[0]), *checks[0][1:]))
    assert_same_bits(results[0], ours(**operands))
    for i, (result, exact, size) in enumerate(checks):
        assert result.shape == exact.shape
        finite = exact.isfinite()
        assert torch.equal(result.isfinite(), finite), f"result {i}: NaN or inf in other places"
        bound = (4 if draw.dtype in HALVES else 16) * limits.eps * size + limits.tiny
        assert bool(((result - exact).abs() <= bound)[finite].all()), f"result {i} is off"


def check_bottleneck(seed, device):
    """No bound by magnitudes holds across a nonlinearity, so errors are relative to the largest."""
    draw = Draw(seed, device)
    operands = draw.bottleneck()
    # Near relu's corner, a rounding error changes a whole term of a gradient.
    share = draw.choice([0, 0.5, 1]) * (
        operands["activation"] != "relu" or draw.dtype not in HALVES
    )
    wanted = [draw.random() < share for _ in tree_leaves(operands)]
    y = lowrank.bottleneck(**operands)
    dy = draw.tensor(*y.shape)
    stale_nan(device)
    results = evaluate(lowrank.bottleneck, operands, wanted, lambda _: dy)
    exact = evaluate(plain_bottleneck, tree_map(wide, operands), wanted, lambda _: dy.double())
    assert y.dtype == draw.dtype and y.is_contiguous()
    assert_same_bits(results[0], y)
    results.append(check_guard_bands(lowrank.bottleneck, operands, y))
    # A few results may all be far smaller than their terms, whose rounding errors remain.
    A = operands["A"].double()
    identity = torch.eye(A.shape[1], dtype=A.dtype, device=device)
    t = plain_bottleneck(**tree_map(wide, operands) | {"A": identity, "bias": None, "add": None})
    of_result = torch.maximum(exact[0].abs(), (t**2 @ A.T**2).sqrt())
    sizes = [of_result, *exact[1:], of_result]
    for result, own, size in zip(results, [*exact, exact[0]], sizes, strict=True):
        # A bias's gradient has the rounding errors of all rows, even where their terms cancel.
        least = max(0.25, math.prod(y.shape[:-1]) ** 0.5 / 64) if own.dim() == 1 else 0.25
        largest = max(size.abs().max().item(), least) if own.numel() else 1
        limit = (4 if draw.dtype in HALVES else 64) * torch.finfo(draw.dtype).eps * largest
        torch.testing.assert_close(result.double(), own, rtol=0, atol=limit)


@pytest.mark.parametrize("part", range(PARTS))
def test_random_calls(device, part):
    for seed in range(SEED + part, SEED + CASES, PARTS):
        try:
            check_call(seed, device)
            if seed % 3 == 0:
                check_bottleneck(seed, device)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails") from error
