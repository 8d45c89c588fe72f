"""Times whole jobs on a Llama with LoRA adapters, beside PEFT and the model without adapters.

The model has eight layers of Llama-3-8B's shape, in bfloat16, with random weights. Every linear
layer has float32 adapters of rank 16, as PEFT makes them. Times are in milliseconds.
"""

import argparse
import copy
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lowrank
import report
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tqdm import tqdm

Sampler = Callable[[], float]
CACHE_LENGTH = 128


@functools.cache
def _llama() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.requires_grad_(False)


def _model(names: list[str], **lora: Any) -> Any:
    """All models share the base weights, which are far larger than any cache."""
    model = copy.deepcopy(_llama(), {id(weight): weight for weight in _llama().parameters()})
    for name in names:
        config = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            init_lora_weights=False,
            **{"r": 16} | lora,
        )
        with torch.device("cuda"):
            if name == names[0]:
                model = get_peft_model(model, config, name)
            else:
                model.add_adapter(name, config)
    return model.eval()


def _tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, 1000, (rows, length), device="cuda")


def _wall_ms(work: Callable[[], object], times: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / times


def graph_decode(model: Any, rows: int, **options: Any) -> Sampler:
    """One step, replayed from a CUDA graph."""
    options |= {
        "input_ids": _tokens(rows, 1),
        "position_ids": torch.zeros(rows, 1, dtype=torch.int64, device="cuda"),
        "attention_mask": torch.ones(rows, 1, 1, CACHE_LENGTH, dtype=torch.bool, device="cuda"),
        "past_key_values": transformers.StaticCache(model.config, CACHE_LENGTH),
        "use_cache": True,
    }
    graph: Any = torch.cuda.CUDAGraph()
    graph.operands = model, options
    with torch.no_grad():
        model(**options)
        with torch.cuda.graph(graph):
            model(**options)
    return functools.partial(_wall_ms, graph.replay, 10)


def generate(model: Any, rows: int, **options: Any) -> Sampler:
    """The median step of generate(), after a prompt of 128 tokens."""

    def sample() -> float:
        moments = []

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            moments.append(time.perf_counter())
            return scores

        prompts = _tokens(rows, 128)
        model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=transformers.LogitsProcessorList([note_time]),
            max_new_tokens=12,
            do_sample=False,
            pad_token_id=0,
            **options,
        )
        return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(moments[1:]))

    return sample


def prefill(model: Any, rows: int, length: int, **options: Any) -> Sampler:
    forward = functools.partial(model, _tokens(rows, length), logits_to_keep=1, **options)
    return functools.partial(_wall_ms, torch.no_grad()(forward), 2)


def train(model: Any, rows: int, saves_memory: bool = False) -> Sampler:
    """Forward and backward over 2048 tokens a row. Checkpointing and autocast save memory."""
    tokens = _tokens(rows, 2048)
    model.train()
    model.enable_input_require_grads()
    if saves_memory:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=saves_memory):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    return functools.partial(_wall_ms, step, 1)


@dataclass(frozen=True)
class Job:
    name: str
    bar: float  # As a multiple of the time without adapters.
    prepare: Callable[..., Sampler]
    options: dict[str, Any]
    adapters: int = 1  # If several, one for each row.
    lora: dict[str, Any] = field(default_factory=dict)


DORA = {"use_dora": True}
RANK_128 = {"r": 128}
JOBS = [
    Job("graph decode, batch 1", 1.02, graph_decode, {"rows": 1}),
    Job("graph decode, batch 8", 1.02, graph_decode, {"rows": 8}),
    Job("graph decode, batch 32", 1.06, graph_decode, {"rows": 32}),
    Job("graph decode, 8 adapters", 1.08, graph_decode, {"rows": 8}, 8),
    Job("eager generate", 1.05, generate, {"rows": 1}),
    Job("eager generate, 8 adapters", 1.25, generate, {"rows": 8}, 8),
    Job("prefill", 1.15, prefill, {"rows": 1, "length": 2048}),
    Job("prefill, 8 adapters", 1.18, prefill, {"rows": 8, "length": 512}, 8),
    Job("train 2k tokens", 1.20, train, {"rows": 1}),
    Job(
        "train 8k tokens, dropout",
        1.15,
        train,
        {"rows": 4, "saves_memory": True},
        1,
        {"lora_dropout": 0.05},
    ),
    Job("rank 128 graph decode, batch 1", 1.10, graph_decode, {"rows": 1}, 1, RANK_128),
    Job("rank 128 graph decode, batch 32", 1.12, graph_decode, {"rows": 32}, 1, RANK_128),
    Job("rank 128 prefill", 1.28, prefill, {"rows": 1, "length": 2048}, 1, RANK_128),
    Job("rank 128 prefill, 8 adapters", 1.35, prefill, {"rows": 8, "length": 512}, 8, RANK_128),
    Job("rank 128 train 2k tokens", 1.30, train, {"rows": 1}, 1, RANK_128),
    Job("DoRA graph decode", 2.5, graph_decode, {"rows": 1}, 1, DORA),
    Job("DoRA train 2k tokens", 1.6, train, {"rows": 1}, 1, DORA),
    Job("compiled generate", 1.15, generate, {"rows": 1, "cache_implementation": "static"}),
]


def _peak_gigabytes(sample: Sampler) -> float:
    """Beyond what is held between steps."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    sample()
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def measure(job: Job) -> report.Row:
    names = [f"adapter{i}" for i in range(job.adapters)]
    options = job.options | ({"adapter_names": names} if job.adapters > 1 else {})
    ours = _model(names, **job.lora)
    lowrank.peft.accelerate(ours)
    samplers = {
        "base": job.prepare(_model([]), **job.options),
        "lowrank": job.prepare(ours, **options),
    }
    # PEFT's mixed batches cannot be captured.
    if job.adapters == 1 or job.prepare is not graph_decode:
        samplers["PEFT"] = job.prepare(_model(names, **job.lora), **options)
    # They take turns, since a GPU slows as it warms. The first two rounds are not counted.
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(7)][2:]
    row: report.Row = {"job": job.name}
    row |= {name: statistics.median(own[name] for own in rounds) for name in samplers}
    row |= {f"{name} / base": row[name] / row["base"] for name in samplers if name != "base"}
    row |= {"bar": job.bar, "met": row["lowrank / base"] <= job.bar}
    if job.prepare is train:
        row |= {f"{name} GB": _peak_gigabytes(samplers[name]) for name in ("lowrank", "PEFT")}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names hold one of these")
    parser.add_argument("--json", type=Path, help="where to save the results")
    options = parser.parse_args()
    jobs = [job for job in JOBS if any(word in job.name for word in options.words or [""])]
    if not jobs:
        parser.error(f"no job has such a name. There are: {'; '.join(job.name for job in JOBS)}")
    print(report.hardware())
    transformers.logging.set_verbosity_error()
    # It plans anew for each length, which takes longer than a short generation.
    torch.backends.cuda.enable_cudnn_sdp(False)
    rows = []
    for job in tqdm(jobs):
        rows.append(measure(job))
        report.save(options.json, {"jobs": rows})
        gc.collect()
    print(report.table(rows, digits=2))


if __name__ == "__main__":
    main()
