"""Quantized bases, DoRA and compiled serving, against PEFT's own code."""

import copy
import pickle

import lowrank
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import HALVES, assert_near, needs_gpu, randn
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel
from twins import NAMES, Twins, config, llama


def our_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [
        event.name
        for event in profile.events()
        if not event.cpu_parent or "lowrank" not in event.cpu_parent.name
    ]
    return sum(name == "lowrank::product" for name in names)


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(device, bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    llama("cpu", width=128).save_pretrained(tmp_path)
    quantized = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    twins = Twins(
        device,
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=quantized, device_map=device
        ),
    )
    assert len(twins.report.changed) == 14 and not twins.report.skipped
    # In 8 bits, a rounding error may move an activation to the next level.
    tolerance = 1e-4 if bits == 4 else 0.05
    twins.assert_same_gradients(tolerance)
    twins.add_adapters()
    with torch.no_grad():
        twins.assert_same_logits(tolerance)
        twins.assert_same_logits(tolerance, adapter_names=NAMES)
        assert our_calls(lambda: twins.ours(twins.ids, adapter_names=NAMES)) >= 14
    kind = type(twins.first_layers()[0])
    assert pickle.loads(pickle.dumps(kind)) is kind
    lowrank.peft.restore(twins.ours)
    assert len({type(layer) for layer in twins.first_layers()}) == 1


def gpt2(device):
    shape = GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=99)
    model = GPT2LMHeadModel(shape).to(device)
    for name, own in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(own, std=0.1)
    return model


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("base", [llama, gpt2])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_dora(device, base, dropout):
    twins = Twins(device, base(device), use_dora=True, lora_dropout=dropout)
    assert twins.report.changed and not twins.report.skipped

    def move(model):
        with torch.no_grad():
            for own in model.parameters():
                own.add_(own.requires_grad * 0.05 * torch.randn_like(own))

    for _ in range(2):  # Nothing is cached.
        twins.both(move)
        twins.assert_same_logits()
    assert our_calls(lambda: twins.ours(twins.ids)) >= len(twins.report.changed)
    twins.assert_same_gradients()
    twins.both(lambda model: model.eval().add_adapter("plain", config()))
    twins.both(lambda model: model.base_model.set_adapter(["plain", "default"]))
    twins.assert_same_logits()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_dora_in_half_precision(device, dtype):
    twins = Twins(device, llama(device, dtype), use_dora=True)
    twins.assert_same_logits(0.05)
    twins.assert_same_gradients(0.1)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("k", [8, 40, 64, 65, 100])
def test_row_norms_need_no_dense_temporary(device, dtype, k):
    W, A, B = randn((2000, 1024), (2000, k), (k, 1024), device=device)
    W = W.to(dtype)
    torch.ops.lowrank.squared_row_norms(W, A, B, 0.5)  # cuBLAS allocates at its first call.
    with torch.profiler.profile(profile_memory=True) as profile:
        squares = torch.ops.lowrank.squared_row_norms(W, A, B, 0.5)
    assert (
        max(
            max(event.self_cpu_memory_usage, event.self_device_memory_usage)
            for event in profile.events()
        )
        < W.nbytes / 2
    )
    rounds_b = W.is_cuda and dtype == torch.bfloat16 and k > 64
    exact = (W.double() + 0.5 * A.double() @ B.double()).square().sum(1)
    assert_near(squares, exact, 1e-3 if rounds_b else 1e-4)


@needs_gpu
def test_dropout_in_half_precision_is_drawn_by_the_kernels():
    layer, _ = Twins("cuda", llama("cuda", torch.bfloat16), lora_dropout=0.5).first_layers()
    x = torch.randn(1, 32, device="cuda", dtype=torch.bfloat16).expand(20000, 32).contiguous()
    with torch.profiler.profile() as profile:
        y = layer.train()(x).float()
    assert not any("aten::" in event.name and "dropout" in event.name for event in profile.events())
    assert y.std(0).min() > 0
    assert_near(y.mean(0), layer.eval()(x[0]).float(), 0.05)


@pytest.mark.parametrize("whole", [False, True], ids=["as generate does", "the PEFT model"])
def test_one_graph_serves_every_order_of_adapters(device, whole):
    twins = Twins(device)
    twins.add_adapters()
    counter = CompileCounterWithBackend("aot_eager")
    if whole:
        twins.ours = torch.compile(twins.ours, backend=counter)
    else:
        inner = twins.ours.get_base_model()
        inner.forward = torch.compile(inner.forward, backend=counter, fullgraph=True)
    with torch.no_grad():
        for turn in range(10):
            names = [NAMES[(turn + row * (turn // 4)) % 4] for row in range(4)]
            twins.assert_same_logits(adapter_names=names, use_cache=False)
    assert counter.frame_count == 1
    assert counter.graphs[0].code.count("ops.lowrank.linear_list(") == 14


def test_a_compiled_model_follows_pefts_switches(device):
    twins = Twins(device, target_modules=["q_proj"])
    twins.add_adapters()
    model, twins.ours = twins.ours, torch.compile(twins.ours, backend="eager", fullgraph=True)
    for step in (
        lambda own: None,
        lambda own: own.set_adapter("b"),
        lambda own: [
            layer.set_scale("b", 3) for layer in own.modules() if hasattr(layer, "set_scale")
        ],
        lambda own: own.base_model.disable_adapter_layers(),
    ):
        step(model), step(twins.theirs)
        twins.assert_same_logits(use_cache=False)


def lora_layers(model):
    return [layer for layer in model.modules() if hasattr(layer, "merged_adapters")]


CHANGES = {
    "merge": [lambda own: own.merge_adapter(), lambda own: own.unmerge_adapter()],
    "two active": [lambda own: own.base_model.set_adapter(["default", "c"])],
    "delete": [lambda own: own.set_adapter("c"), lambda own: own.delete_adapter("c")],
    "merged by hand": [
        lambda own: [layer.merged_adapters.append("default") for layer in lora_layers(own)],
        lambda own: [setattr(layer, "merged_adapters", []) for layer in lora_layers(own)],
    ],
    "active by hand": [
        lambda own: [layer.active_adapters.__setitem__(0, "c") for layer in lora_layers(own)],
        lambda own: [setattr(layer, "_active_adapter", "default") for layer in lora_layers(own)],
    ],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pickled", [False, True], ids=["fresh", "pickled"])
def test_a_compiled_model_follows_its_lists_of_names(change, pickled):
    twins = Twins("cpu", target_modules=["q_proj"])
    twins.add_adapters()
    model = pickle.loads(pickle.dumps(twins.ours)) if pickled else twins.ours
    twins.ours = torch.compile(model, backend="eager", fullgraph=True)
    for step in (lambda own: None, *CHANGES[change]):
        step(model), step(twins.theirs)
        # The second call takes the compiler's short cut past unchanged modules.
        for _ in range(2):
            twins.assert_same_logits(use_cache=False)


@pytest.mark.parametrize("options", [{}, {"adapter_names": NAMES}], ids=["active", "mixed"])
def test_pefts_own_forward_still_compiles_whole(options):
    twins = Twins("cpu")
    twins.add_adapters()
    ours, theirs = twins.first_layers()
    for layer in (ours, theirs):
        layer.set_adapter(["default", "c"])
        layer.lora_A["c"].register_forward_hook(lambda module, inputs, output: 2 * output)
    x = torch.randn(4, 32)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_near(compiled(x, **options), theirs(x, **options), 1e-4)


def test_no_guard_looks_into_a_list_of_names():
    layer, _ = Twins("cpu").first_layers()
    names = []

    def note(guards):
        names.extend(guard.name for guard in guards)
        return [True] * len(guards)

    torch.compile(layer, backend="eager", options={"guard_filter_fn": note})(torch.randn(2, 32))
    assert any("_view" in name for name in names)
    assert not any("_active_adapter" in name or "merged_adapters" in name for name in names)


def test_restore_leaves_a_layer_as_peft_made_it():
    twins = Twins("cpu")
    lowrank.peft.restore(twins.ours)
    ours, theirs = ({k: type(v) for k, v in vars(own).items()} for own in twins.first_layers())
    assert ours == theirs


def half_dora(device, dtype, cast=True, **options):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(128, 256, bias=False, device=device, dtype=dtype))
    base[0].weight.data[:64] *= 1e-3
    shape = LoraConfig(target_modules=["0"], use_dora=True, **options)
    return get_peft_model(base, shape, autocast_adapter_dtype=cast)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("grad", [False, True])
def test_dora_in_half_precision_on_rows_that_the_adapter_outweighs(device, dtype, grad):
    model = half_dora(device, dtype)
    torch.nn.init.normal_(model.base_model.model[0].lora_B["default"].weight, std=0.05)
    x = torch.randn(32, 128, device=device, dtype=dtype)
    exact = copy.deepcopy(model).double()(x.double())[:, :64]
    lowrank.peft.accelerate(model)
    with torch.set_grad_enabled(grad):
        assert (model(x)[:, :64] - exact).norm() / exact.norm() < 0.004


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_fresh_dora_equals_its_base(device, dropout):
    model = half_dora(device, torch.bfloat16, cast=False, lora_dropout=dropout).train()
    lowrank.peft.accelerate(model)
    x = torch.eye(128, device=device, dtype=torch.bfloat16)
    assert torch.equal(model(x), model.base_model.model[0].base_layer(x))
