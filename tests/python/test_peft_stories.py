"""Random stories about a PEFT model, told to an accelerated copy and to plain PEFT alike."""

import copy

import lowrank
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from support import assert_near
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 3 * 8).view(3, 8)
ADAPTERS = st.fixed_dictionaries(
    {
        "r": st.sampled_from([1, 4]),
        "target_modules": st.sampled_from([["up"], ["0.up", "1.down"], ["up", "down"]]),
        "lora_dropout": st.sampled_from([0.0, 0.5]),
    }
).flatmap(
    lambda usual: st.sampled_from([{}, {}, {"lora_bias": True}, {"use_dora": True}]).map(
        usual.__or__
    )
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


class Story(RuleBasedStateMachine):
    """Compiled code outlives a story, so each one also meets the graphs of other models."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        first = LoraConfig(r=2, target_modules=["0.up"], init_lora_weights=False)
        self.theirs = get_peft_model(Net(Block(), Block()), first, "a").eval()
        self.ours = copy.deepcopy(self.theirs)
        lowrank.peft.accelerate(self.ours)
        self.call = self.ours

    def both(self, action):
        for model in (self.ours, self.theirs):
            torch.manual_seed(1)
            action(model)

    def layers(self, model):
        return [own for own in model.modules() if isinstance(own, LoraLayer)]

    def is_merged(self):
        return any(own.merged for own in self.layers(self.theirs))

    def some_names(self, data, **sizes):
        return data.draw(st.lists(st.sampled_from(sorted(self.theirs.peft_config)), **sizes))

    @precondition(lambda self: not self.is_merged())
    @rule(name=st.sampled_from("abc"), options=ADAPTERS, again=st.booleans())
    def add_or_load_again(self, name, options, again):
        if name in self.theirs.peft_config:
            self.both(lambda model: model.delete_adapter(name))
        config = LoraConfig(**options, init_lora_weights=False)
        self.both(lambda model: model.add_adapter(name, copy.deepcopy(config)))
        self.both(lambda model: (model.set_adapter(name), model.train(model.training)))
        if again:
            lowrank.peft.accelerate(self.ours)

    @precondition(lambda self: len(self.theirs.peft_config) > 1 and not self.is_merged())
    @rule(data=st.data())
    def delete(self, data):
        (name,) = self.some_names(data, min_size=1, max_size=1)
        self.both(lambda model: model.delete_adapter(name))

    @rule(data=st.data())
    def switch(self, data):
        names = self.some_names(data, min_size=1, max_size=2, unique=True)
        self.both(lambda model: model.base_model.set_adapter(list(names)))

    @precondition(lambda self: not self.is_merged())
    @rule(enabled=st.booleans())
    def disable_or_enable(self, enabled):
        self.both(lambda model: [own.enable_adapters(enabled) for own in self.layers(model)])

    @precondition(lambda self: not any(own.disable_adapters for own in self.layers(self.theirs)))
    @rule()
    def merge_or_unmerge(self):
        merged = self.is_merged()
        self.both(lambda model: model.unmerge_adapter() if merged else model.merge_adapter())

    @precondition(lambda self: not self.is_merged())
    @rule(factor=st.sampled_from([0.5, 3]))
    def rescale(self, factor):
        self.both(lambda model: [own.scale_layer(factor) for own in self.layers(model)])

    @rule(whole=st.booleans())
    def compile(self, whole):
        if whole:
            self.call = torch.compile(self.ours, backend="eager")
        for block in [] if whole else self.ours.get_base_model():
            block.compile(backend="eager")

    @rule(training=st.booleans())
    def train_or_evaluate(self, training):
        self.both(lambda model: model.train(training))

    @rule()
    def take_a_step(self):
        for call, model in ((self.call, self.ours), (self.theirs, self.theirs)):
            torch.manual_seed(2)
            if (loss := call(X).square().mean()).requires_grad:
                loss.backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
                model.zero_grad()

    @precondition(lambda self: not self.theirs.training and not self.is_merged())
    @rule(data=st.data())
    def mix_a_batch(self, data):
        names = [*self.some_names(data, min_size=2, max_size=2), "__base__"]
        if not any(self.theirs.peft_config[name].use_dora for name in names[:2]):
            with torch.no_grad():
                assert_near(*(f(X, adapter_names=names) for f in (self.call, self.theirs)), 1e-4)

    @invariant()
    def results_agree(self):
        results = []
        for call in (self.call, self.theirs):
            torch.manual_seed(2)
            results.append(call(X))
        assert_near(*results, 1e-4)


@torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096)
def test_stories():
    Story.TestCase.settings = settings(max_examples=25, stateful_step_count=12)
    Story.TestCase().runTest()
