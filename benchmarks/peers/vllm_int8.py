"""Writes the W8A8 checkpoint that vLLM needs to run at 8 bits on a CPU: python vllm_int8.py SOURCE TARGET."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SCHEME = {
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}

source, target = map(Path, sys.argv[1:])
shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
for name in [name for name in tensors if name.endswith("_proj.weight")]:
    weight = tensors[name].float()
    scale = weight.abs().amax(dim=1, keepdim=True) / 127
    tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
save_file(tensors, target / "model.safetensors")

config = json.loads((source / "config.json").read_text())
config["quantization_config"] = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"linear": SCHEME},
    "ignore": ["lm_head"],
}
(target / "config.json").write_text(json.dumps(config))
