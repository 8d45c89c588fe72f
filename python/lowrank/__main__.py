"""``python -m lowrank info | bench``."""

import argparse
from collections.abc import Sequence

import torch
from torch.utils.benchmark import Timer

import lowrank
from lowrank._extension import BUILD


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)


def _kernels() -> str:
    return (
        ", ".join(BUILD["architectures"]) or f"none, because {BUILD['missing']} when it was built"
    )


def info() -> None:
    print(f"lowrank {lowrank.__version__}, built for torch {BUILD['torch']}")
    print(f"torch: {torch.__version__}")
    print(f"kernels: {_kernels()}")
    print(f"schedule: {lowrank.get_schedule()}")
    if not torch.cuda.is_available():
        print("GPU: none, so products run on the CPU through ATen")
    for i in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(i)
        print(f"GPU {i}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs")


def bench(options: argparse.Namespace) -> None:
    on_gpu = options.device == "cuda"
    print(
        "device:",
        torch.cuda.get_device_name()
        if on_gpu
        else "the CPU, where lowrank calls ATen as PyTorch does",
    )
    vectors = () if options.vectors == 1 else (options.vectors,)
    shapes = [(options.n, options.k), (options.k, options.m), (options.m, *vectors)]
    dtype = getattr(torch, options.dtype)
    A, B, v = (torch.randn(shape, device=options.device, dtype=dtype) for shape in shapes)
    print(f"A {shapes[0]}, B {shapes[1]}, v {shapes[2]}, {options.dtype}")
    print(lowrank.explain(A, B, v))

    scope = {"lowrank": lowrank, "A": A, "B": B, "v": v}
    statements = ["lowrank.matmul(A, B, v)", "A @ (B @ v)"]
    times = []
    for statement in statements:
        timer = Timer(statement, globals=scope, num_threads=torch.get_num_threads())
        timer.timeit(10)
        times.append(timer.blocked_autorange(min_run_time=0.5).median * 1e6)
    # Only now, so that the float64 copies are not in the GPU's cache while the clock runs.
    exact = A.double() @ (B.double() @ v.double())
    results = [lowrank.matmul(A, B, v), A @ (B @ v)]
    for statement, time, result in zip(statements, times, results, strict=True):
        error = ((result - exact).norm() / exact.norm()).item()
        print(f"{statement:24} {time:10.1f} us   error against float64 {error:.1e}")
    print(f"speed-up: {times[1] / times[0]:.2f} x")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lowrank", description=lowrank.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build and the GPUs")
    timing = commands.add_parser(
        "bench",
        help="time a product beside A @ (B @ v)",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    timing.add_argument("-n", "--n", type=_positive, default=5000, help="rows of A")
    timing.add_argument("-m", "--m", type=_positive, default=4000, help="columns of B")
    timing.add_argument("-k", "--k", type=_positive, default=1000, help="the rank")
    timing.add_argument("--vectors", type=_positive, default=1, help="columns of v")
    timing.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "float64"],
        default="float32",
        help="of all three",
    )
    timing.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where to run",
    )
    options = parser.parse_args(arguments)
    if options.command == "info":
        info()
    elif options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch finds none")
    else:
        bench(options)


if __name__ == "__main__":
    main()
