"""Streams a batch of tiny products from pinned host memory, with copies and compute overlapping."""

import argparse
import statistics
import time
from collections.abc import Callable

import lowrank
import torch


def milliseconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=2**20)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--streams", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a GPU.")
    A, B, v, y = (torch.randn(options.problems, 8, 8, pin_memory=True) for _ in range(4))
    chunks = list(zip(*(tensor.chunk(options.chunks) for tensor in (A, B, v, y)), strict=True))
    streams = [torch.cuda.Stream() for _ in range(options.streams)]

    def run(lanes: list[torch.cuda.Stream], compute: bool = True) -> None:
        for i, (*inputs, output) in enumerate(chunks):
            with torch.cuda.stream(lanes[i % len(lanes)]):
                operands = [tensor.cuda(non_blocking=True) for tensor in inputs]
                output.copy_(
                    lowrank.matmul(*operands) if compute else operands[2], non_blocking=True
                )

    print(
        f"{options.problems} products of 8 x 8 x 8 with 8 vectors on {torch.cuda.get_device_name()}"
    )
    print(f"copies alone {milliseconds(lambda: run(streams, compute=False)):8.2f} ms")
    print(f"serial       {milliseconds(lambda: run(streams[:1])):8.2f} ms")
    y.fill_(torch.nan)
    print(f"overlapped   {milliseconds(lambda: run(streams)):8.2f} ms")
    torch.testing.assert_close(y, A @ (B @ v), atol=1e-3, rtol=1e-4)
    print("the results match PyTorch's")


if __name__ == "__main__":
    main()
