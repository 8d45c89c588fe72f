"""Compiled code guards all that it assumes about a layer, and no more."""

import copy

import lowrank
import pytest
import torch
from support import assert_near
from torch._dynamo.testing import CompileCounter
from twins import Twins, config


def hooked(layer):
    layer.lora_A["default"].register_forward_hook(lambda module, inputs, output: 2 * output)


def with_hooked_base(layer):
    layer.base_layer.register_forward_hook(lambda module, inputs, output: 2 * output)


def with_replaced_forward(layer):
    layer.lora_A["default"].forward = lambda x: x[:, :8]


def with_another_module(layer):
    layer.lora_B["default"] = torch.nn.Linear(8, 32)


def with_other_scales(layer):
    layer.scaling = {"default": 7.0}


@pytest.mark.parametrize(
    "second",
    [
        {"lora_dropout": 0.5},
        {"lora_bias": True},
        {"use_dora": True},
        hooked,
        with_hooked_base,
        with_replaced_forward,
        with_another_module,
        with_other_scales,
    ],
    ids=lambda own: getattr(own, "__name__", str(own)),
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
def test_a_graph_serves_no_layer_with_other_settings(device, second):
    x = torch.randn(4, 32, device=device)
    run = torch.compile(lambda layer: layer(x), backend="eager", fullgraph=True)
    run(Twins(device).first_layers()[0].train())
    twins = Twins(device, **second) if isinstance(second, dict) else Twins(device)
    results = []
    for layer, call in zip(twins.first_layers(), (run, lambda own: own(x)), strict=True):
        torch.manual_seed(3)
        if callable(second):
            second(layer)
        results.append(call(layer.to(device).train()))
    assert_near(*results, 1e-5)


def test_a_name_loaded_again_with_more_targets(device):
    twins = Twins(device, target_modules=["q_proj", "v_proj"])
    model, twins.ours = twins.ours, torch.compile(twins.ours, backend="eager")
    for targets in (["q_proj"], ["q_proj", "v_proj"]):
        for own in (model, twins.theirs):
            torch.manual_seed(1)
            if "b" in own.peft_config:
                own.delete_adapter("b")
            own.add_adapter("b", config(target_modules=targets))
            own.eval().set_adapter("b")
        twins.assert_same_logits(use_cache=False)
        twins.assert_same_logits(adapter_names=["b", "default"] * 2, use_cache=False)


@pytest.mark.parametrize("mixed", [False, True], ids=["active", "mixed"])
def test_new_names_need_no_new_graph(mixed):
    twins, counter = Twins("cpu", target_modules=["q_proj"]), CompileCounter()
    model = twins.ours
    if mixed:
        twins.ours = torch.compile(model, backend=counter)
    else:  # As generate does. PEFT's own wrapper reads the active adapter's name.
        inner = model.get_base_model()
        inner.forward = torch.compile(inner.forward, backend=counter)
    for number in range(10):
        for own in (model, twins.theirs):
            torch.manual_seed(number)
            own.add_adapter(f"user{number}", config(target_modules=["q_proj"]))
            own.eval().set_adapter(f"user{number}")
            if number > 0:
                own.delete_adapter(f"user{number - 1}")
        names = {"adapter_names": [f"user{number}", "default"] * 2} if mixed else {}
        with torch.no_grad():
            twins.assert_same_logits(use_cache=False, **names)
    assert counter.frame_count == 1


def test_a_scale_that_compiled_code_changes():
    """diffusers does so at every call."""

    def scaled(layer, x):
        layer.scale_layer(0.5)
        y = layer(x)
        layer.unscale_layer(0.5)
        return y + layer(x)

    ours, theirs = Twins("cpu").first_layers()
    x, compiled = torch.randn(4, 32), torch.compile(scaled, backend="eager", fullgraph=True)
    for _ in range(2):
        assert_near(compiled(ours, x), scaled(theirs, x), 1e-5)


def test_a_shallow_copy_and_its_original_both_follow_a_change():
    ours, theirs = Twins("cpu").first_layers()
    x, twin = torch.randn(4, 32), copy.copy(ours)
    run = torch.compile(lambda layer: layer(x), backend="eager", fullgraph=True)
    for layer in (ours, theirs):
        layer.scaling["default"] = 5.0
    for layer in (ours, twin):
        assert_near(run(layer), theirs(x), 1e-5)
    lowrank.peft.restore(twin)
    ours.scaling["default"] = theirs.scaling["default"] = 6.0
    assert_near(run(ours), theirs(x), 1e-5)
