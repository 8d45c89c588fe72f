"""A problem to time: its inputs, and how lowrank and PyTorch compute it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lowrank
import timing
import torch
import torch.nn.functional as F
from lowrank._extension import extension
from torch import Tensor

Inputs = dict[str, Any]
SCALE = 2.0  # Of a call that adds the product to something.


@dataclass(frozen=True)
class Case:
    n: int
    m: int
    k: int
    dtype: torch.dtype
    vectors: int = 1
    column_major: str = ""  # Which of "A" and "B" are.
    padding: int = 0  # After each column of A, as in GPyTorch.
    in_columns: bool = False  # The vectors are matmul's columns, not linear's rows.
    batch: int = 0
    diagonals: bool = False  # With `middle` and `diagonal`.
    float32_factors: bool = False
    adapters: int = 0
    run: int = 1  # The neighbouring rows that share an entry of the index.
    slices: tuple[int, ...] = ()  # Their widths add up to n.
    weight: bool = False
    add: bool = False
    backward: bool = False  # With the gradients for x and the factors.
    dropout: float = 0
    quantized: bool = False  # The weight has 4 bits, as bitsandbytes makes them.
    activation: str = ""  # With this or a norm, the call is `bottleneck`.
    norm: bool = False
    gate: bool = False  # The result is x times the bottleneck's sigmoid, as in Qwen4.

    def __str__(self) -> str:
        width = f"({' + '.join(map(str, self.slices))})" if self.slices else self.n
        notes = {
            f"{width} x {self.m}, rank {self.k}, {str(self.dtype).removeprefix('torch.')}": True,
            f"{self.vectors} {'columns' if self.in_columns else 'rows'}": self.vectors > 1,
            f"batch of {self.batch}": self.batch,
            f"{self.adapters} adapter{'s' * (self.adapters > 1)}": self.adapters,
            f"runs of {self.run}": self.run > 1,
            "float32 factors": self.float32_factors,
            f"column-major {' and '.join(self.column_major)}": self.column_major,
            "with diagonals": self.diagonals,
            "with a 4-bit `weight`" if self.quantized else "with `weight`": self.weight,
            "RMS norm": self.norm,
            self.activation: self.activation,
            "then a sigmoid gate": self.gate,
            "with `add`": self.add,
            f"dropout {self.dropout}": self.dropout,
            "forward and backward": self.backward,
        }
        return ", ".join(note for note, shown in notes.items() if shown)

    @property
    def factor_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_factors else self.dtype

    @property
    def in_rows(self) -> bool:
        terms = self.adapters or self.slices or self.weight or self.add or self.float32_factors
        return not self.in_columns and bool(self.vectors > 1 or terms or self.is_bottleneck)

    @property
    def is_bottleneck(self) -> bool:
        return bool(self.activation or self.norm)

    @property
    def factor_bytes(self) -> int:
        elements = (self.n + self.m * max(1, len(self.slices))) * self.k * max(1, self.adapters)
        return elements * self.factor_dtype.itemsize

    @property
    def size(self) -> int:
        """The bytes that a forward call must read and write."""
        others = (self.n * (1 + self.add) + self.m) * self.vectors
        others += self.diagonals * (self.n + self.k)
        weight = (
            self.weight * self.n * self.m * (33 / 64 if self.quantized else self.dtype.itemsize)
        )
        return int(self.factor_bytes + others * self.dtype.itemsize + weight) * max(1, self.batch)

    def sets(self, count: int = 0) -> list[tuple[Inputs]]:
        """Random operands, each starting on 512 bytes as a fresh allocation would."""
        count = count or timing.sets_for(self.size)

        def many(shape: tuple[int, ...], dtype: torch.dtype, scale: float = 1) -> Tensor:
            stride = -(-math.prod(shape) // 256) * 256
            pool = torch.empty(count, stride, device="cuda", dtype=dtype).normal_(0, scale)
            return pool[:, : math.prod(shape)].unflatten(1, shape)

        batch = (self.batch,) if self.batch else ()
        stack = (self.adapters,) if self.adapters else batch

        def factor(name: str, rows: int, cols: int, padding: int = 0) -> Tensor:
            turned = name in self.column_major
            shape = (cols, rows + padding) if turned else (rows, cols)
            values = many((*stack, *shape), self.factor_dtype, cols**-0.5)
            return values[..., :rows].mT if turned else values

        widths = self.slices or (self.n,)
        ups = zip(*(factor("A", n, self.k, self.padding) for n in widths), strict=True)
        downs = zip(*(factor("B", self.k, self.m) for _ in widths), strict=True)
        entries = self.vectors // self.run
        rows = (entries, self.run) if self.run > 1 else (self.vectors,)
        columns = (*batch, self.m, self.vectors) if self.in_columns else (self.m,)
        parts: Inputs = {
            "A": [list(own) if self.slices else own[0] for own in ups],
            "B": [list(own) if self.slices else own[0] for own in downs],
            "x": many((*rows, self.m) if self.in_rows else columns, self.dtype),
        }
        if self.diagonals:
            parts["middle"] = many((self.k,), self.dtype)
            parts["diagonal"] = many((self.n,), self.dtype)
        if self.adapters:
            parts["index"] = torch.rand(count, entries, device="cuda").argsort() % self.adapters
        if self.norm:
            parts["norm_weight"] = many((self.k,), self.dtype)
        if self.quantized:
            parts["weight"] = [self._quantized() for _ in range(count)]
        elif self.weight:
            parts["weight"] = many((self.n, self.m), self.dtype, self.m**-0.5)
        if self.add:
            parts["add"] = many((*rows, self.n), self.dtype)
        if self.backward:
            shape = (
                (*rows, self.n) if self.in_rows else (*batch, self.n, *columns[len(batch) + 1 :])
            )
            parts["dy"] = many(shape, self.dtype)
        return [(dict(zip(parts, own, strict=True)),) for own in zip(*parts.values(), strict=True)]

    def _quantized(self) -> lowrank.Weight4bit:
        import bitsandbytes as bnb

        dense = torch.empty(self.n, self.m, device="cuda", dtype=self.dtype).normal_(
            0, self.m**-0.5
        )
        params = bnb.nn.Params4bit(dense, quant_type="nf4").cuda()
        weight: Any = lowrank.Weight4bit.from_bitsandbytes(params)
        weight.by_bitsandbytes = functools.partial(
            bnb.matmul_4bit, B=params, quant_state=params.quant_state
        )
        return weight

    def _scale(self) -> float:
        return SCALE if self.weight or self.add else 1.0

    def _ours(self, A: Any, B: Any, x: Tensor, **terms: Any) -> Tensor:
        if not self.in_rows:
            return lowrank.matmul(A, B, x, **terms)
        if self.is_bottleneck:
            activation: Any = self.activation or None
            return lowrank.bottleneck(x, A, B, activation=activation, **terms)
        if self.dropout:
            terms["dropout"] = self.dropout
        call = lowrank.packed_linear if self.slices else lowrank.linear
        return call(x, A, B, scale=self._scale(), **terms)

    def _eager(self, A: Any, B: Any, x: Tensor, **terms: Any) -> Tensor:
        if self.diagonals:
            return A @ (terms["middle"] * (B @ x)) + terms["diagonal"] * x
        if not self.in_rows:
            return A @ (B @ x)
        if self.is_bottleneck:
            t = F.linear(x, B)
            t = F.rms_norm(t, (self.k,), terms["norm_weight"], 1e-6) if self.norm else t
            return F.linear(getattr(F, self.activation)(t) if self.activation else t, A)
        pairs = zip(A, B, strict=True) if self.slices else [(A, B)]
        parts = [self._adapter(up, down, x, terms.get("index")) for up, down in pairs]
        y = (torch.cat(parts, -1) if self.slices else parts[0]).to(x.dtype)
        if self.add:
            y = torch.add(terms["add"], y, alpha=SCALE)
        if self.weight:
            weight = terms["weight"]
            base = F.linear(x, weight) if isinstance(weight, Tensor) else weight.by_bitsandbytes(x)
            y = torch.add(base, y, alpha=1 if self.add else SCALE)
        return y

    def _adapter(self, A: Tensor, B: Tensor, x: Tensor, index: Tensor | None) -> Tensor:
        """With an index, a gather and two bmm, or where that moves more bytes a masked loop."""
        x = F.dropout(x.to(A.dtype), self.dropout) if self.dropout else x.to(A.dtype)
        if index is None:
            return x @ B.T @ A.T
        runs = x.view(len(index), self.run, self.m)
        if self.k < self.run * self.adapters and len(index) * A[0].nbytes < 2**31:
            y = runs @ B[index].mT @ A[index].mT
        else:
            masks = F.one_hot(index, self.adapters).view(-1, 1, self.adapters, 1)
            t = (runs @ B.flatten(0, 1).T).unflatten(-1, (-1, self.k)) * masks
            y = t.flatten(-2) @ A.mT.flatten(0, 1)
        return y.view(*x.shape[:-1], -1)

    def _step(self, forward: Callable[..., Tensor], inputs: Inputs) -> Any:
        if self.gate:
            return inputs["x"] * forward(**inputs).sigmoid()
        if not self.backward:
            return forward(**inputs)
        leaves = {name: inputs[name].detach().requires_grad_() for name in ("A", "B", "x")}
        terms = {name: value for name, value in inputs.items() if name != "dy"}
        return torch.autograd.grad(forward(**terms | leaves), list(leaves.values()), inputs["dy"])

    def ours(self, inputs: Inputs) -> Any:
        return self._step(self._ours, inputs)

    def eager(self, inputs: Inputs) -> Any:
        return self._step(self._eager, inputs)

    def plain(self, inputs: Inputs) -> Any:
        """The bottleneck without its step."""
        return self._step(lambda x, A, B, **_: lowrank.linear(x, A, B), inputs)

    def base(self, inputs: Inputs) -> None:
        """The layer without its adapter."""
        F.linear(inputs["x"], inputs["weight"])
        if self.backward:
            torch.matmul(inputs["dy"], inputs["weight"])

    def kernel(self, inputs: Inputs) -> str:
        extension.record_routes(True)
        self.ours(inputs)
        return (extension.record_routes(False) or [""])[0].split()[1]
