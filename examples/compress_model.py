"""Compresses a language model, with and without calibration, saves it and opens it again."""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import lowrank
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

LENGTH = 256


@torch.no_grad()
def perplexity(model: Any, batches: list[torch.Tensor]) -> float:
    return torch.stack([model(ids, labels=ids).loss for ids in batches]).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or a folder; default: a random Llama")
    parser.add_argument("--text", type=Path, help="in UTF-8. Its last quarter is kept for testing")
    parser.add_argument("--width", type=int, default=256, help="of the random Llama")
    parser.add_argument("--keep", type=float, default=0.8)
    options = parser.parse_args()
    if bool(options.model) != bool(options.text):
        parser.error("--model and --text go together")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.model:
        dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        text = options.text.read_text(encoding="utf-8-sig")
        ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    else:
        sizes = {"hidden_size": options.width, "intermediate_size": 2 * options.width}
        shape = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, vocab_size=1000)
        dense, ids = AutoModelForCausalLM.from_config(shape), torch.randint(1000, (8 * LENGTH,))
    if len(ids) < 4 * LENGTH:
        parser.error(f"expected --text to have at least {4 * LENGTH} tokens, but it has {len(ids)}")
    batches = list(ids.to(device).unfold(0, LENGTH, LENGTH).unsqueeze(1))
    calibration, test = batches[: -len(batches) // 4], batches[-len(batches) // 4 :]

    plain, calibrated = (copy.deepcopy(dense.to(device).eval()) for _ in range(2))
    lowrank.compress(plain, keep=options.keep, calibration=False)
    print(lowrank.compress(calibrated, keep=options.keep, calibration=calibration))
    for name, model in {"dense": dense, "plain SVD": plain, "calibrated": calibrated}.items():
        print(
            f"{name}: {model.num_parameters()} parameters, perplexity {perplexity(model, test):.1f}"
        )

    with tempfile.TemporaryDirectory() as folder:
        calibrated.save_pretrained(folder)
        loaded = lowrank.from_pretrained(folder).to(device)
        print(
            "same after loading:", torch.equal(loaded(test[0]).logits, calibrated(test[0]).logits)
        )


if __name__ == "__main__":
    main()
