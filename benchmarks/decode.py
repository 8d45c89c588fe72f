"""What LoRA adapters cost a decode step of a Llama-shaped model with random weights, in ms."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import lowrank
import report
import timing
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM


@torch.inference_mode()
def step_ms(model: Any, batch: int, capture: bool = True, **options: Any) -> report.Row:
    ids = torch.randint(32000, (batch, 1), device="cuda")
    times: list[float] = []
    while len(times) < 13 or sum(times) < 1000:
        start = time.perf_counter()
        model(ids, **options)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    row = {"eager": statistics.median(times[3:])}
    if capture:
        # With a ready mask, transformers has no need to read the device.
        mask = torch.zeros(batch, 1, 1, 1, device="cuda", dtype=torch.bfloat16)
        model(ids, attention_mask=mask, use_cache=False, **options)
        row["graph"] = (
            timing.replay_us(lambda: model(ids, attention_mask=mask, use_cache=False, **options))
            / 1e3
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to save the results")
    options = parser.parse_args()
    print(report.hardware())
    shape = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=32000,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(shape).bfloat16().eval()
    step_ms(model, 1, capture=False)  # The first steps of a process are slow.
    steps = {"base, batch 1": step_ms(model, 1), "base, batch 8": step_ms(model, 8)}

    def lora() -> LoraConfig:
        return LoraConfig(
            r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )

    model = get_peft_model(model, lora(), adapter_name="a0").eval()
    steps["PEFT, one adapter"] = step_ms(model, 1)
    lowrank.peft.accelerate(model)
    steps["lowrank, one adapter"] = step_ms(model, 1)
    lowrank.peft.restore(model)
    names = [f"a{i}" for i in range(8)]
    for name in names[1:]:
        model.add_adapter(name, lora())
    # PEFT copies its row lists from the host in every layer, which a graph cannot capture.
    steps["PEFT, eight adapters"] = step_ms(model.eval(), 8, capture=False, adapter_names=names)
    lowrank.peft.accelerate(model)
    steps["lowrank, eight adapters"] = step_ms(model, 8, adapter_names=names)

    eager = {name: row["eager"] for name, row in steps.items()}
    base = eager["base, batch 1"]
    steps["lowrank, one adapter"]["bar"] = base + (eager["PEFT, one adapter"] - base) / 3
    steps["lowrank, eight adapters"]["bar"] = 1.5 * eager["base, batch 8"]
    rows = [
        {"step": name} | row | ({"met": row["eager"] <= row["bar"]} if "bar" in row else {})
        for name, row in steps.items()
    ]
    print(report.table(rows))
    report.save(options.json, {"steps": rows})


if __name__ == "__main__":
    main()
