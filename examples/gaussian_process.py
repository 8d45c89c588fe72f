"""Fits a GPyTorch model whose kernel has low rank. Each step is exact, and costs O(n k^2)."""

import argparse
from typing import Any

import gpytorch
import lowrank
import torch
from torch import Tensor


class FourierModel(gpytorch.models.ExactGP):
    """Its covariance is that of a sum of sines and cosines with Gaussian coefficients."""

    def __init__(self, x: Tensor, y: Tensor, frequencies: int) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.log_variances = torch.nn.Parameter(torch.zeros(2 * frequencies))

    def forward(self, x: Tensor) -> Any:
        angles = x * torch.arange(1, len(self.log_variances) // 2 + 1, device=x.device)
        features = torch.cat([angles.sin(), angles.cos()], -1)
        covariance = lowrank.LowRankMatrix(features, features.T, middle=self.log_variances.exp())
        return gpytorch.distributions.MultivariateNormal(
            torch.zeros_like(x[:, 0]), covariance.to_linear_operator()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--check", action="store_true", help="also build the n x n matrix")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.linspace(0, 6, options.points, device=device, dtype=torch.float64).unsqueeze(-1)
    y = (3 * x[:, 0]).sin() + 0.2 * torch.randn_like(x[:, 0])
    model = FourierModel(x, y, frequencies=8).to(x).train()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(options.steps):
        optimizer.zero_grad()
        (-likelihood(model(x), y)).backward()
        optimizer.step()

    marginal = model.likelihood(model(x))
    print(f"noise: {model.likelihood.noise.sqrt().item():.3f}")
    print(f"covariance: {type(marginal.lazy_covariance_matrix).__name__}")
    if options.check:
        dense = torch.distributions.MultivariateNormal(marginal.mean, marginal.covariance_matrix)
        error = abs(marginal.log_prob(y) / dense.log_prob(y) - 1)
        print(f"relative error against the dense matrix: {error:.1e}")


if __name__ == "__main__":
    main()
