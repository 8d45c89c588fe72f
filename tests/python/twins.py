"""A small random Llama in PEFT's hands, and a copy in ours."""

import copy

import lowrank
import torch
from peft import LoraConfig, get_peft_model
from support import assert_near
from transformers import LlamaConfig, LlamaForCausalLM

NAMES = ["b", "__base__", "default", "c"]


def config(**changes):
    return LoraConfig(
        **{
            "r": 8,
            "lora_alpha": 16,
            "target_modules": "all-linear",
            "init_lora_weights": False,
            "task_type": "CAUSAL_LM",
        }
        | changes
    )


def llama(device, dtype=torch.float32, width=32):
    torch.manual_seed(0)
    shape = LlamaConfig(
        hidden_size=width,
        intermediate_size=72 if width == 32 else 2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=99,
        pad_token_id=0,
    )
    return LlamaForCausalLM(shape).to(device, dtype)


class Twins:
    """One model in PEFT's hands, and a copy in ours."""

    def __init__(self, device, base=None, **changes):
        self.theirs = get_peft_model(
            llama(device) if base is None else base, config(**changes)
        ).eval()
        self.ours = copy.deepcopy(self.theirs)
        self.report = lowrank.peft.accelerate(self.ours)
        self.ids = torch.randint(1, 99, (4, 6), device=device)

    def both(self, action):
        results = []
        for model in (self.ours, self.theirs):
            torch.manual_seed(1)
            results.append(action(model))
        return results

    def add_adapters(self):
        self.both(
            lambda model: model.add_adapter(
                "b", config(r=3, target_modules=["q_proj", "down_proj"])
            )
        )
        self.both(lambda model: model.add_adapter("c", config(r=16, use_rslora=True)))
        self.both(lambda model: model.eval())

    def assert_same_logits(self, tolerance=1e-4, **options):
        assert_near(*self.both(lambda model: model(self.ids, **options).logits), tolerance)

    def first_layers(self):
        return self.both(lambda model: model.get_submodule(self.report.changed[0]))

    def assert_same_gradients(self, tolerance=1e-4):
        def gradients(model):
            parameters = [own for own in model.train().parameters() if own.requires_grad]
            loss = model(self.ids, labels=self.ids).loss
            return torch.cat([own.flatten() for own in torch.autograd.grad(loss, parameters)])

        assert_near(*self.both(gradients), tolerance)
