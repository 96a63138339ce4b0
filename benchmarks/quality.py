"""How far a model's next-token distributions are from transformers' in float32, over real prose."""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace.kernels.interface import PAGE_SIZE, Batch
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.hub import download
from tailrace.models.loader import load_model
from tailrace.models.model import Model
from tailrace.server.bench.prose import prose
from tailrace.server.engine.startup.backends import open_device, open_kernels
from tailrace.server.messages import EngineConfig


class Quality(NamedTuple):
    kl: float  # mean KL(reference || ours), in nats
    top_token: float  # share of positions with the same likeliest token


def prose_tokens(folder: Path, count: int) -> list[int]:
    return AutoTokenizer.from_pretrained(folder)(
        prose(8 * count), truncation=True, max_length=count
    ).input_ids


@torch.no_grad()
def float32_logprobs(folder: str | Path, tokens: list[int]) -> Tensor:
    # Only eager attention applies soft caps.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens])).logits[0].log_softmax(1)


def sequence_logprobs(model: Model, tokens: list[int]) -> Tensor:
    """One sequence in one step: [tokens, vocabulary]."""
    count, groups, switch = len(tokens), len(model.cache_groups), model.spec.rotary_switch
    pages = math.ceil(count / PAGE_SIZE)

    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.kernels.device)

    positions = ints(range(count))
    batch = Batch(
        tokens=ints(tokens),
        positions=positions,
        rotary_rows=positions + (switch if switch and count > switch else 0),
        sequences=ints([0] * count),
        starts=ints([0, count]),
        page_tables=ints([[range(pages)]] * groups),
        longest_query=count,
    )
    hidden = model.forward(batch, model.new_caches([pages] * groups))
    return model.logits(hidden).log_softmax(1).cpu()


def measure(config: EngineConfig, tokens: list[int], reference: Tensor) -> Quality:
    """With the kernels and precision that the engine chooses for this config."""
    checkpoint = Checkpoint(config.model)
    kernels = open_kernels(config, open_device(config, rank=0), checkpoint.dtype)
    ours = sequence_logprobs(load_model(checkpoint, kernels, len(tokens), config.quantization), tokens)
    top_token = (ours.argmax(1) == reference.argmax(1)).float().mean().item()
    return Quality(ours.neg_().add_(reference).mul_(reference.exp()).sum(1).mean().item(), top_token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="Hugging Face names or folders")
    parser.add_argument(
        "--quantization", nargs="+", choices=["int8", "int4"], default=[], help="measure these too"
    )
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    print("| Model | Weights | KL | Top token |\n|---|---|---|---|")
    for name in options.models:
        folder = download(name)
        tokens = prose_tokens(folder, options.tokens)
        reference = float32_logprobs(folder, tokens)
        for quantization in (None, *options.quantization):
            config = EngineConfig(str(folder), dtype=options.dtype, quantization=quantization)
            kl, top_token = measure(config, tokens, reference)
            print(f"| {name} | {quantization or options.dtype} | {kl:.2g} | {top_token:.1%} |", flush=True)


if __name__ == "__main__":
    main()
