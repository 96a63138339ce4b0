"""How far GGUF files of a Llama or SmolLM model are from transformers in float32 on the same values."""

import argparse
from pathlib import Path

import gguf
import torch
from quality import measure, prose_tokens
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from tailrace.models.hub import download
from tailrace.server.messages import EngineConfig


@torch.no_grad()
def dequantized_logprobs(original: Path, file: Path, tokens: list[int]) -> Tensor:
    """Nothing of tailrace reads the file. Each weight is in memory only while its module runs."""
    config = AutoConfig.from_pretrained(original)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    stored.setdefault("output.weight", stored["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    modules = {module: name for name, module in model.named_modules() if hasattr(module, "weight")}
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}

    def fill(module: nn.Module, inputs: object) -> None:
        tensor = stored[f"{names[modules[module]]}.weight"]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if count := heads.get(modules[module].rpartition(".")[2]):
            weight = weight.unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)
        module.weight = nn.Parameter(weight)

    for module in modules:
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(lambda module, inputs, output: delattr(module, "weight"))
    return model(torch.tensor([tokens])).logits[0].log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "original", help="the model that the files were converted from; only its config is read"
    )
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    original = download(options.original, weights=False)
    tokens = prose_tokens(original, options.tokens)
    print("| File | KL | Top token |\n|---|---|---|")
    for file in map(download, options.files):
        reference = dequantized_logprobs(original, file, tokens)
        kl, top_token = measure(EngineConfig(str(file)), tokens, reference)
        print(f"| {file.name} | {kl:.2g} | {top_token:.1%} |", flush=True)


if __name__ == "__main__":
    main()
