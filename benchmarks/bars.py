"""The time that each kind of problem is held to, and a problem's row of results."""

from dataclasses import replace
from typing import Any

import timing
import torch
from cases import Case, Inputs
from report import Row
from torch.utils._pytree import tree_leaves, tree_map

# By kind: the bar is factor x floor + allowance.
FLOOR_BARS = {
    "one vector": (1.05, 1.8),
    "one vector, unaligned": (1.15, 2.2),
    "a few vectors": (1.15, 2.5),
    "indexed": (1.25, 3.0),
    "packed": (1.25, 3.0),
    "small problems": (1.25, 0.0),
    "thin": (1.25, 4.0),
    "thin, indexed": (1.25, 6.0),
    "wide": (1.2, 4.0),
}


def kind_of(case: Case) -> str:
    half, half_factors = case.dtype.itemsize == 2, case.factor_dtype.itemsize == 2
    thin = half and case.k <= 64
    if case.backward:
        return "training" if thin and case.weight and case.vectors >= 2048 else "other"
    if case.batch:
        return "small problems" if case.size >= 100e6 and max(case.n, case.m) <= 64 else "other"
    if case.is_bottleneck:
        return "bottleneck" if case.vectors <= 64 else "other"
    if case.quantized:
        fits = thin and case.n * case.m >= 16e6 and case.vectors <= 64
        return (
            "other"
            if not fits
            else "4-bit layer"
            if case.vectors <= 8
            else "4-bit layer, 9 to 64 rows"
        )
    if case.weight:
        if thin and case.vectors <= 64 and case.m % 8 == 0 and case.n * case.m >= 10**6:
            return "layer"
        is_aligned = case.m % 8 == case.n % 8 == case.k % 8 == 0
        fits = half and is_aligned and case.k <= 256 and case.adapters <= 16
        return "any layer" if fits and 2 * case.n * case.m >= 16e6 else "other"
    if case.adapters or case.slices:
        few = case.vectors <= min(256, 16 * max(1, case.adapters))
        if thin and half_factors and case.k % 8 == 0 and few:
            return "packed" if case.slices else "indexed"
    if half and case.vectors > 16:
        if thin:
            return "thin, indexed" if case.adapters else "thin"
        if half_factors and not case.adapters:
            return "wide" if case.vectors <= 128 else "wide, over 128 rows"
    if case.dtype == torch.float64 or case.vectors > 16 or case.adapters or case.slices:
        return "other"
    if case.float32_factors:
        return "float32"
    if case.vectors == 1:
        up = case.n if "A" in case.column_major else case.k
        down = case.k if "B" in case.column_major else case.m
        aligned = all(line * case.dtype.itemsize % 16 == 0 for line in (up, down))
        return "one vector" if aligned else "one vector, unaligned"
    return "a few vectors" if half or case.vectors <= 4 else "float32" if case.k <= 64 else "other"


def _bar(case: Case, row: Row) -> float:
    kind = row["kind"]
    if kind in FLOOR_BARS:
        factor, allowance = FLOOR_BARS[kind]
        return factor * row["floor"] + allowance
    if kind == "layer":
        base = row["base"] if case.vectors <= 16 else 1.1 * row["base"] + 1
        return base + case.factor_bytes / 2.5e6 + (case.adapters > 0)
    if kind == "any layer":
        bytes_share = case.factor_bytes / (case.n * case.m * case.dtype.itemsize)
        share = (
            bytes_share if case.vectors <= 256 else case.k * (case.n + case.m) / (case.n * case.m)
        )
        return 1.3 * row["base"] * (1 + share)
    if kind == "4-bit layer":
        return 1.8 * row["floor"] + 3 + (case.adapters > 0)
    if kind == "4-bit layer, 9 to 64 rows":
        return row["base"] + 1 + (case.adapters > 0) * case.factor_bytes / 2.5e6
    if kind == "bottleneck":
        return row["plain"] + 0.7
    if kind == "training":
        reading = timing.floor_us(case.vectors * (case.n + case.m) * case.dtype.itemsize)
        return row["base"] + (4.7 if case.dropout else 3.3) * reading + 12
    if kind == "wide, over 128 rows":
        if case.k % 8 == 0:
            return 1.1 * row["eager"]
        padded = replace(case, k=case.k + -case.k % 8)
        copying = 2 * timing.floor_us(case.n * case.k * case.dtype.itemsize)
        return 1.1 * timing.graph_us(padded.eager, padded.sets()) + copying
    if kind == "float32":
        return row["eager"] / 1.5
    return (1.25 if case.dtype == torch.float16 else 1.05) * row["eager"] + 0.3


def verify(case: Case, inputs: Inputs) -> None:
    """Against float64. Dropout draws its own mask, so that is left out."""

    def widened(value: Any) -> Any:
        return value.double() if value.is_floating_point() else value

    dense = {"weight": inputs["weight"].dequantize(torch.float64)} if case.quantized else {}
    case, wide = replace(case, dropout=0), tree_map(widened, inputs | dense)
    results = case.ours(inputs), case.eager(wide), case.eager(tree_map(torch.abs, wide))
    if case.is_bottleneck:  # An activation may hide the size of its input.
        results = *results[:2], results[1].abs().max()
    limits = torch.finfo(case.dtype)
    for ours, exact, size in zip(*map(tree_leaves, results), strict=True):
        if not bool(((ours - exact).abs() <= 8 * limits.eps * size + limits.tiny).all()):
            raise AssertionError(f"lowrank is wrong for {case}")


def measure(case: Case) -> Row:
    """Cold times beside the bar."""
    torch.cuda.empty_cache()  # Each graph leaves a pool behind.
    sets = case.sets()
    verify(case, *sets[0])
    row: Row = {"case": str(case), "kind": kind_of(case), "kernel": case.kernel(*sets[0])}
    row |= {
        "eager": timing.graph_us(case.eager, sets),
        "lowrank": timing.graph_us(case.ours, sets),
        "floor": timing.floor_us(case.size),
    }
    if case.weight:
        dense = replace(case, quantized=False).sets() if case.quantized else sets
        row["base"] = timing.graph_us(case.base, dense)
    if case.is_bottleneck:
        row["plain"] = timing.graph_us(case.plain, sets)
    row["bar"] = _bar(case, row)
    row["met"] = row["lowrank"] <= row["bar"]
    return row
