"""Replaces a model's linear layers by truncated SVDs, saves it, and loads it again."""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
from lowrank.nn import LowRankLinear
from torch import nn


def compress(model: nn.Module, rank: int, keep_values: bool = True) -> nn.Module:
    """Changes each layer that gets smaller. Without `keep_values` it only makes room to load."""
    for name, layer in list(model.named_modules()):
        if type(layer) is not nn.Linear or rank * sum(layer.weight.shape) >= layer.weight.numel():
            continue
        if keep_values:
            smaller = LowRankLinear.from_linear(layer, rank)
        else:
            smaller = LowRankLinear(
                layer.in_features,
                layer.out_features,
                rank,
                layer.bias is not None,
                layer.weight.device,
                layer.weight.dtype,
            )
        model.set_submodule(name, smaller)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--rank", type=int, default=102)
    options = parser.parse_args()
    width, device = options.width, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    def build() -> nn.Module:
        return nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        ).to(device)

    # Random weights do not compress, so these get singular values that fall off.
    dense = build()
    for weight in (parameter for parameter in dense.parameters() if parameter.dim() == 2):
        U, s, Vh = torch.linalg.svd(weight, full_matrices=False)
        weight.copy_(U * (4 * s / torch.arange(1, len(s) + 1, device=device) ** 1.5) @ Vh)

    small = compress(copy.deepcopy(dense), options.rank)
    x = torch.randn(8, width, device=device)
    counts = [
        sum(parameter.numel() for parameter in model.parameters()) for model in (dense, small)
    ]
    print(f"parameters: {counts[0]} -> {counts[1]}")
    print(f"relative error: {(small(x) - dense(x)).norm() / dense(x).norm():.4f}")

    with tempfile.TemporaryDirectory() as folder:
        torch.save(small.state_dict(), Path(folder) / "model.pt")
        loaded = compress(build(), options.rank, keep_values=False)
        loaded.load_state_dict(torch.load(Path(folder) / "model.pt"))
    print("same after loading:", torch.equal(loaded(x), small(x)))


if __name__ == "__main__":
    main()
