"""LowRankLinear."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from lowrank.nn import LowRankLinear
from safetensors.torch import load, save
from support import assert_near, randn
from torch.utils.flop_counter import FlopCounterMode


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


def test_its_weight_is_built_only_when_its_values_are_used(device):
    A, B, x = randn((6, 2), (2, 8), (3, 8), device=device)
    layer = LowRankLinear.from_factors(A, B)
    with FlopCounterMode(display=False) as counter:
        weight = layer.weight
        facts = (
            isinstance(weight, torch.Tensor),
            weight.shape,
            weight.dtype,
            weight.device,
            weight.dim(),
        )
    assert facts == (True, (6, 8), A.dtype, A.device, 2) and counter.get_total_flops() == 0
    for y in (
        F.linear(x, weight),
        x @ weight.T,
        x @ weight.data.t(),
        x @ torch.stack([weight])[0].T,
    ):
        assert_near(y, x @ B.T @ A.T, 1e-5)
    weight.sum().backward()
    assert_near(layer.A.grad, B.sum(1).expand(6, 2), 1e-5)


def test_its_weight_cannot_be_changed_in_silence():
    layer = LowRankLinear(8, 6, 2)
    before = layer.weight.clone()
    for write in (
        lambda w: w.data.add_(1),
        lambda w: w.__iadd__(1),
        lambda w: setattr(w, "data", before),
        lambda w: w.__setitem__(0, 1),
    ):
        with pytest.raises(RuntimeError, match="cannot be written to"), torch.no_grad():
            write(layer.weight)
    for initialize in (
        torch.nn.init.kaiming_uniform_,
        torch.nn.init.xavier_normal_,
        lambda w: w.data.normal_(),
    ):
        with pytest.warns(UserWarning, match="leaves the layer as it is"):
            initialize(layer.weight)
    assert torch.equal(layer.weight, before)


def test_in_a_transformer_encoder_layer(device):
    dense = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    ours = copy.deepcopy(dense)
    ours.linear1, ours.linear2 = (
        LowRankLinear.from_linear(own, 16) for own in (dense.linear1, dense.linear2)
    )
    x = torch.randn(2, 5, 16, device=device)
    with torch.no_grad():
        assert_near(ours(x), dense(x), 1e-4)
        assert_near(torch.compile(ours, backend="aot_eager")(x), dense(x), 1e-4)
