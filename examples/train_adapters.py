"""Trains many adapters of one frozen layer in one batch, each on a task of its own."""

import argparse

import lowrank
import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=64)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    count, width, rank = options.adapters, options.width, 8
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_default_device(device)

    weight = (torch.randn(width, width) / width**0.5).bfloat16()
    # Each task differs from the frozen layer by a matrix of low rank.
    tasks = torch.randn(count, width, 2) / 2, torch.randn(count, 2, width) / width**0.5
    ups = torch.zeros(count, width, rank, requires_grad=True)
    downs = (torch.randn(count, rank, width) / width**0.5).requires_grad_()
    optimizer = torch.optim.Adam(
        [{"params": [ups], "lr": 0.03}, {"params": [downs], "lr": 0.05 / width**0.5}]
    )
    index = torch.arange(count)  # An adapter for each sequence. Any order would do.
    for step in range(options.steps):
        x = torch.randn(count, 64, width, dtype=torch.bfloat16)
        target = lowrank.linear(x, *tasks, weight=weight, index=index)
        y = lowrank.linear(x, ups, downs, weight=weight, index=index)
        losses = (y - target).float().square().mean((1, 2))
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        if step in (0, options.steps - 1):
            print(f"step {step}: worst loss {losses.max():.4f}")


if __name__ == "__main__":
    main()
