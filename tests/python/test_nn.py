"""LowRankLinear."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from lowrank.nn import LowRankLinear
from safetensors.torch import load, load_file, save
from support import assert_near, randn


def test_initial_output_variance_is_like_linear():
    x = torch.randn(256, 512)
    expected = torch.nn.Linear(512, 384)(x).var()
    for rank in (4, 64):
        assert 0.8 < LowRankLinear(512, 384, rank)(x).var() / expected < 1.25


@pytest.mark.parametrize("bias", [False, True])
def test_from_linear_is_the_truncated_svd_and_to_linear_undoes_it(device, bias):
    dense = torch.nn.Linear(20, 12, bias, device=device, dtype=torch.float64).eval()
    layer = LowRankLinear.from_linear(dense, 5)
    error = torch.linalg.matrix_norm(layer.to_linear().weight - dense.weight, 2)
    torch.testing.assert_close(error, torch.linalg.svdvals(dense.weight)[5])
    full = LowRankLinear.from_linear(dense, 12)
    x = dense.weight.new_ones(3, 20)
    torch.testing.assert_close(full(x), dense(x))
    torch.testing.assert_close(full.to_linear().state_dict(), dense.state_dict())
    assert not layer.training and "rank=5" in repr(layer)


def test_from_linear_keeps_half_precision_and_frozen_parameters(device):
    dense = torch.nn.Linear(16, 16, device=device, dtype=torch.bfloat16).requires_grad_(False)
    layer = LowRankLinear.from_linear(dense, 4)
    assert {(p.dtype, p.requires_grad) for p in layer.parameters()} == {(torch.bfloat16, False)}


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"rank in \[0, 3\] for shape \(3, 4\), but got 9"):
        LowRankLinear.from_linear(torch.nn.Linear(4, 3), 9)
    with pytest.raises(ValueError, match="rank to be at least 0, but got -1"):
        LowRankLinear(4, 3, -1)
    with pytest.raises(RuntimeError, match=r"A has shape \(4, 2\) and B has shape \(3, 8\)"):
        LowRankLinear.from_factors(*randn((4, 2), (3, 8)))


def test_survives_copies_files_and_compile(device):
    A, B, bias, x = randn((2, 6), (2, 8), (6,), (3, 8), device=device)
    layer = LowRankLinear.from_factors(A.T, B, bias)
    loaded = LowRankLinear(8, 6, 2, device=device)
    loaded.load_state_dict(load(save(layer.state_dict())))
    for version in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        loaded,
        torch.compile(layer, fullgraph=True),
    ):
        assert_near(version(x), x @ B.T @ A + bias, 1e-5)


def test_the_stored_format_still_opens():
    layer = LowRankLinear(3, 2, 1)
    layer.load_state_dict(load_file(Path(__file__).with_name("low_rank_linear_v1.safetensors")))
    # A = [[1], [2]], B = [[1, 2, 3]], bias = [0.5, -0.5].
    assert layer(torch.ones(3)).tolist() == [6.5, 11.5]
    assert list(layer.state_dict()) == ["A", "B", "bias"]
