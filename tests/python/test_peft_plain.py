"""accelerate changes no result, whatever surrounds a call."""

import threading
from concurrent.futures import ThreadPoolExecutor

import lowrank
import peft
import pytest
import torch
import torch.nn.functional as F
from lowrank.peft import _batches
from support import assert_near, saved_bytes
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from twins import NAMES, Twins, config, llama


def test_calls_that_overlap_keep_their_own_adapters(device):
    twins = Twins(device)
    twins.add_adapters()
    orders = [NAMES, NAMES[::-1]]
    expected = [twins.theirs(twins.ids, adapter_names=names).logits for names in orders]
    started, may_go_on = ([threading.Event() for _ in orders] for _ in range(2))
    own = threading.local()

    def pause(*_):
        started[own.number].set()
        assert may_go_on[own.number].wait(60)

    def call(number):
        own.number = number
        return twins.ours(twins.ids, adapter_names=orders[number]).logits

    with (
        twins.ours.get_input_embeddings().register_forward_pre_hook(pause),
        ThreadPoolExecutor(2) as pool,
    ):
        calls = []
        for number in range(2):
            calls.append(pool.submit(call, number))
            assert started[number].wait(60)
        for number in range(2):
            may_go_on[number].set()
            assert_near(calls[number].result(), expected[number], 1e-4)
    twins.assert_same_logits()


def test_a_fake_call_leaves_no_fake_index(device):
    twins = Twins(device)
    twins.add_adapters()
    _batches._cached_index.cache_clear()
    layer, _ = twins.first_layers()
    hooks = twins.ours._enable_peft_forward_hooks(adapter_names=NAMES)
    with FakeTensorMode(allow_non_fake_inputs=True), hooks:
        assert layer(torch.ones(4, 32, device=device)).shape == (4, 32)
    twins.assert_same_logits(adapter_names=NAMES)


def test_a_wider_base_output_is_not_rounded(device):
    layers = Twins(device, init_lora_weights=True).first_layers()
    x = torch.randn(3, 32, device=device)
    for layer in layers:
        layer.base_layer.register_forward_hook(lambda *hook: hook[2].float() + 2.0**-14)
    with torch.autocast(device, dtype=torch.bfloat16):
        ours, theirs = (layer(x) for layer in layers)
    assert ours.dtype == torch.float32 and torch.equal(ours, theirs)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def test_whatever_changes_a_linear_layer_is_obeyed(device, monkeypatch):
    twins = Twins(device)
    with Doubling():
        twins.assert_same_logits()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if type(module) is torch.nn.Linear else y
    ):
        twins.assert_same_logits()
    for owner, name in (
        (F, "linear"),
        (torch.nn.Linear, "forward"),
        (peft.tuners.lora.Linear, "forward"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, doubled(getattr(owner, name)))
            twins.assert_same_logits()


@pytest.mark.parametrize("shape", [(), (1,), (3, 1)], ids=str)
def test_a_tensor_for_a_scale(device, shape):
    layers = Twins(device).first_layers()
    x, scale = torch.randn(3, 32, device=device), torch.rand(shape, device=device)
    for layer in layers:
        layer.scaling["default"] = scale
    assert_near(*(layer(x) for layer in layers), 1e-5)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_inputs(device, layout):
    x = torch.nested.nested_tensor(
        [torch.randn(2, 32), torch.randn(3, 32)], device=device, layout=layout
    )
    ours, theirs = (torch.cat(layer(x).unbind()) for layer in Twins(device).first_layers())
    assert_near(ours, theirs, 1e-5)


def test_gradients_for_each_sample(device):
    layers, x = Twins(device).first_layers(), torch.randn(3, 32, device=device)
    for layer in layers:
        call_for_per_sample_grads(layer, batch_size=3)(x).sum().backward()
    assert_near(*(layer.lora_A["default"].weight.grad_sample for layer in layers), 1e-5)


def test_restore_after_offloading():
    from accelerate import cpu_offload

    twins = Twins("cpu")
    cpu_offload(twins.ours, torch.device("cpu"))
    twins.assert_same_logits()
    lowrank.peft.restore(twins.ours)
    twins.assert_same_logits()


def test_a_frozen_down_projection_saves_no_input(device):
    layers, x = Twins(device).first_layers(), torch.randn(64, 32, device=device, requires_grad=True)
    for layer in layers:
        layer.lora_A.requires_grad_(False)
    ours, theirs = (saved_bytes(lambda own=own: own(x), own.parameters()) for own in layers)
    assert ours <= theirs < x.nbytes


def test_reports_and_repr_are_pefts(device):
    twins = Twins(device)
    assert repr(twins.ours) == repr(twins.theirs)
    assert twins.ours.get_layer_status() == twins.theirs.get_layer_status()


def test_an_untested_peft_warns_once(monkeypatch):
    model = Twins("cpu").theirs
    monkeypatch.setattr(peft, "__version__", "9.1.0")
    with pytest.warns(UserWarning, match="but PEFT 9.1.0 is installed") as seen:
        lowrank.peft.accelerate(model)
        lowrank.peft.accelerate(model)
    assert len(seen) == 1


def test_dropout_beside_float32_adapters_does_not_overflow_float16(device):
    for options in ({}, {"use_dora": True}):
        base = llama(device, torch.float16)
        layer, _ = Twins(device, base, lora_dropout=0.5, lora_alpha=1, **options).first_layers()
        x = torch.zeros(40, 32, device=device, dtype=torch.float16)
        x[:, 0] = 60000
        assert bool(layer.train()(x).isfinite().all())


def test_the_report_names_offloaded_layers_and_a_model_without_adapters():
    from accelerate import cpu_offload

    model = cpu_offload(Twins("cpu").theirs, torch.device("cpu"))
    with pytest.warns(UserWarning, match="nothing to speed up"):
        report = lowrank.peft.accelerate(model)
    assert not report.changed and len(report.skipped) == 14 and "offloaded" in str(report)
    with pytest.warns(UserWarning, match="has no LoRA layers"):
        lowrank.peft.accelerate(llama("cpu"))


def test_names_that_transformers_would_ignore_are_refused():
    twins = Twins("cpu")
    with pytest.raises(ValueError, match="no adapter_names for generate_batch"):
        twins.ours.generate_batch([[1, 2]], adapter_names=["default"])
    model = llama("cpu")
    model.add_adapter(config())
    lowrank.peft.accelerate(model)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="adapter_names"):
            call(twins.ids, adapter_names=["default", "__base__"] * 2)
    assert model(twins.ids).logits.shape == (4, 6, 99)
    lowrank.peft.restore(model)
    assert not model._forward_pre_hooks
