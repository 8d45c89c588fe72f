"""compress on models as people have them, and the saved folder as people open it."""

import copy
import json
from pathlib import Path

import lowrank
import pytest
import torch
import transformers
from lowrank.nn import LowRankLinear
from peft import LoraConfig, get_peft_model
from support import assert_near, run_script
from test_compress import IDS, MODELS, SIZES, layers, logits, plain_svd
from torch import nn

TOKENS = torch.randint(3, 99, (8, 32), generator=torch.Generator().manual_seed(0))


def saved(model, folder, **options):
    plain_svd(model, rank=8)
    model.save_pretrained(folder, **options)
    return model.eval()


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4,
        image_size=8, patch_size=4,
    )  # fmt: skip
    text = transformers.LlamaConfig(**SIZES)
    shape = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_id=1)
    return transformers.LlavaForConditionalGeneration(shape)


def test_keeping_everything_changes_nothing():
    model = MODELS["llama"]()
    before = logits(model)
    assert not lowrank.compress(model, keep=1.0).changed and torch.equal(logits(model), before)


def test_the_heads_of_a_plain_module_are_left_alone():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy, self.value, self.body = (nn.Linear(64, n) for n in (10, 20, 64))
            self.last = nn.Linear(64, 64)

        def forward(self, x):
            features = self.body(x).relu()
            return self.policy(features), self.value(features)

    batches = [torch.randn(200, 64)]
    assert list(lowrank.compress(Agent(), keep=0.5, calibration=batches).changed) == ["body"]
    report = plain_svd(layers(64, 256, 10), keep=0.5)
    assert list(report.changed) == ["0"] and "output head" in report.skipped["1"]


def test_errors_are_those_of_rows_that_the_fit_did_not_see():
    model = layers(128, 128, 4, bias=False)
    dense, fresh = copy.deepcopy(model[0]), torch.randn(4000, 128)
    error = lowrank.compress(model, rank=32, calibration=[torch.randn(128, 128)]).changed["0"].error
    assert error == pytest.approx(
        ((model[0](fresh) - dense(fresh)).norm() / dense(fresh).norm()).item(), rel=0.1
    )


@pytest.mark.parametrize("name", ["opt", "t5"])
def test_padding_is_not_counted(name):
    opt = transformers.OPTConfig(**SIZES, ffn_dim=128, word_embed_proj_dim=64)
    model = transformers.OPTForCausalLM(opt) if name == "opt" else MODELS[name]()
    mask = (torch.arange(32) < 20).long().expand(8, -1)
    weights = []
    for filler in (3, 50):
        batch = {"input_ids": TOKENS.where(mask.bool(), filler), "attention_mask": mask}
        if name == "t5":
            shorter = mask * (torch.arange(32) < 12)
            batch["decoder_input_ids"] = TOKENS.where(shorter.bool(), filler)
            batch["decoder_attention_mask"] = shorter
        own = copy.deepcopy(model)
        report = lowrank.compress(own, rank=8, calibration=[batch])
        weights.append([own.get_submodule(key).weight.clone() for key in report.changed])
    assert len(weights[0]) >= 12
    for first, second in zip(*weights, strict=True):
        assert_near(first, second, 1e-3)


def test_a_tower_that_calibration_never_reaches_stays_dense():
    report = lowrank.compress(llava(), rank=8, calibration=[TOKENS])
    assert report.changed and not any("vision" in name for name in report.changed)
    assert any("vision" in name and "never reaches" in why for name, why in report.skipped.items())


@pytest.mark.parametrize("name", ["Falcon", "Mixtral", "Llama"])
def test_every_weight_matrix_is_in_the_report_also_the_second_time(name, tmp_path):
    sizes = {key: own for key, own in SIZES.items() if name != "Falcon" or "inter" not in key}
    shape = getattr(transformers, f"{name}Config")(**sizes, num_key_value_heads=4)
    model = transformers.AutoModelForCausalLM.from_config(shape)
    matrices = {
        key.removesuffix(".weight") for key, own in model.named_parameters() if own.dim() > 1
    }
    for _ in range(2):
        report = plain_svd(model, rank=8)
        assert matrices <= {*report.changed, *report.skipped}
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_a_layer_held_twice_stays_one_layer():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, shared, nn.Linear(32, 4))
    report = plain_svd(model, rank=4, include="0")
    assert model[0] is model[1] and {"0", "1"} <= set(report.skipped)


def test_a_peft_model_is_refused():
    model = get_peft_model(MODELS["llama"](), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="without PEFT's adapters"):
        plain_svd(model, rank=8)
    assert not any(isinstance(own, LowRankLinear) for own in model.modules())


def test_what_is_saved_describes_the_model_as_it_is_then(tmp_path):
    model = MODELS["llama"]()
    twin = type(model)(model.config)
    mlp = model.model.layers[0].mlp

    def densify():
        for name, own in list(model.named_modules()):
            if isinstance(own, LowRankLinear):
                model.set_submodule(name, own.to_linear())

    for step in (
        lambda: plain_svd(model.model, rank=8),
        lambda: setattr(mlp, "up_proj", mlp.up_proj.to_linear()),
        lambda: plain_svd(model, rank=4, include="lm_head"),
        densify,
    ):
        step()
        for own in (model, twin):
            own.save_pretrained(tmp_path)
            loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
            assert torch.equal(logits(loaded), logits(own))
            is_dense = not any(isinstance(part, LowRankLinear) for part in own.modules())
            assert is_dense != ("lowrank" in (tmp_path / "config.json").read_text())


def test_transformers_opens_the_folder_after_import_lowrank_and_raises_without(tmp_path):
    expected = logits(saved(MODELS["llama"](), tmp_path / "model"))[0, -1, 0].item()
    script = f"""
        import {{}}, torch, transformers
        from tokenizers import Tokenizer, models
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        options = dict(tokenizer=words, device="cpu")
        model = transformers.pipeline("text-generation", "{tmp_path}/model", **options).model
        print(model(torch.tensor({IDS.tolist()})).logits[0, -1, 0].item())
    """
    assert float(run_script(script.format("lowrank"), tmp_path).stdout) == pytest.approx(expected)
    without = run_script(script.format("sys"), tmp_path, check=False)
    assert without.returncode != 0 and "mismatch" in without.stderr.lower()


def test_a_folder_of_version_1_opens_through_transformers():
    folder = Path(__file__).with_name("stored") / "compressed_v1"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    torch.testing.assert_close(model(torch.tensor([[1, 2, 3]])).logits[0, -1], expected)


def test_another_head_or_none(tmp_path):
    model = saved(MODELS["bert"](), tmp_path / "whole")
    expected = model.bert(IDS).last_hidden_state
    model.bert.save_pretrained(tmp_path / "body")
    for folder in ("whole", "body"):
        for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
            loaded = kind.from_pretrained(tmp_path / folder)
            assert torch.equal(loaded.base_model(IDS).last_hidden_state, expected)


def test_a_subclass_and_a_list_in_auto_map(tmp_path):
    class OwnLlama(transformers.LlamaForCausalLM):
        pass

    model = OwnLlama(MODELS["llama"]().config)
    model.config.auto_map = {"AutoTokenizer": ["words.Slow", None]}
    saved(model, tmp_path)
    loaded = lowrank.from_pretrained(tmp_path)
    assert type(loaded) is OwnLlama and torch.equal(logits(loaded), logits(model))


def test_dtype_reaches_the_keys_that_transformers_renames(tmp_path):
    model = saved(llava(), tmp_path)
    loaded, found = lowrank.from_pretrained(tmp_path, output_loading_info=True)
    assert torch.equal(logits(loaded), logits(model)) and not found["unexpected_keys"]
    narrow = lowrank.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {own.dtype for own in narrow.parameters()} == {torch.bfloat16}


def test_post_init_changes_nothing():
    model = MODELS["bert"]()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.bias)
    plain_svd(model, rank=8)
    before = logits(model)
    model.post_init()
    assert torch.equal(logits(model), before)


def test_a_stale_or_damaged_file_is_named(tmp_path):
    saved(MODELS["llama"](), tmp_path)
    model = saved(MODELS["llama"](), tmp_path, max_shard_size="40KB")
    with pytest.raises(ValueError, match=r"model\.safetensors is left from an earlier save"):
        lowrank.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)  # The shards go, and their index stays.
    assert torch.equal(logits(lowrank.from_pretrained(tmp_path)), logits(model))
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        lowrank.from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"use_dora": True}], ids=str)
def test_other_adapters_merge_too(options):
    base = layers(32, 32, 4)
    plain_svd(base, rank=8)
    shape = LoraConfig(target_modules=["0"], init_lora_weights=False, **options)
    model, x = get_peft_model(base, shape), torch.randn(3, 32)
    before = model(x)
    assert_near(model.merge_and_unload(safe_merge=True)(x), before, 1e-5)
