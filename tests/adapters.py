"""Adapters that peft makes, and what peft computes with them."""

import copy
import warnings

import peft
import torch

# Together they cover every linear layer, few of them, rsLoRA, and ranks and alphas that differ by module.
KINDS = {
    "everywhere": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "usual": {"r": 5, "lora_alpha": 8, "use_rslora": True, "layers_to_transform": [1]},
    "patterned": {
        "r": 4,
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 19, r"1\.mlp\.(up_proj|c_fc)": 1, "c_attn": 7},
        "alpha_pattern": {"down_proj": 20, r"^model\.layers\.0\..*": 3},
    },
}


def make_adapter(base, folder, seed=0, strength=0.05, **config):
    """Saves an adapter with random weights, and returns the model that has it."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=strength)
        model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()
