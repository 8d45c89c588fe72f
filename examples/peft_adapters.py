"""Generates with its own LoRA adapter for each row, before and after lowrank.peft.accelerate."""

import argparse
import time

import lowrank
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or a folder; default: a random Llama")
    parser.add_argument("--width", type=int, default=512, help="of the random Llama")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    if options.model:
        base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    else:
        shape = LlamaConfig(
            hidden_size=options.width,
            intermediate_size=2 * options.width,
            num_hidden_layers=4,
            num_attention_heads=4,
            vocab_size=1000,
        )
        base = AutoModelForCausalLM.from_config(shape)

    # Random adapters stand in for trained ones, which model.load_adapter(path, name) would bring.
    def adapter(rank: int) -> LoraConfig:
        return LoraConfig(
            r=rank,
            lora_alpha=1,
            target_modules="all-linear",
            init_lora_weights=False,
            task_type="CAUSAL_LM",
        )

    model = get_peft_model(base, adapter(8), adapter_name="small")
    model.add_adapter("large", adapter(32))
    model.to(device).eval()
    names = ["small", "large", "__base__", "small"]
    prompts = torch.randint(3, 1000, (len(names), 5), device=device)

    def generate(label: str) -> list[list[int]]:
        for _ in range(2):  # The first run warms up.
            start = time.perf_counter()
            tokens = model.generate(
                input_ids=prompts,
                adapter_names=names,
                max_new_tokens=options.tokens,
                do_sample=False,
                pad_token_id=0,
            ).tolist()
        print(f"{label}: {(time.perf_counter() - start) * 1e3:.0f} ms on {device}")
        return tokens

    before = generate("PEFT")
    print(lowrank.peft.accelerate(model))
    print("same tokens:", generate("lowrank") == before)


if __name__ == "__main__":
    main()
