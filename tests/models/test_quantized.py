"""Quantized safetensors load with the values that they were saved with."""

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from safetensors.torch import save_file

from tailrace.models.checkpoint import Checkpoint
from tests.checkpoints import tiny_checkpoint, tiny_model
from tests.models.harness import assert_matches, edit_config, editing_weights, refused
from tests.models.matrices import assert_same_matrices, bands

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def compressed(folder, preset, **changes):
    """Saved by the format's own library, beside the same model as that library widens it."""
    model = tiny_model("llama", **SIZES)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    torch.manual_seed(0)
    largest = 448 if "FP8" in preset else 2 ** (scheme.weights.num_bits - 1)
    for name, tensor in model.state_dict().items():
        if name.endswith("_scale"):
            scales = (torch.rand(tensor.shape) + 1) * 0.3 / largest
            tensor.copy_(scales.log2().round().exp2() if "MXFP4" in preset else scales)
        elif name.endswith("zero_point"):
            tensor.copy_(torch.randint(-2, 2, tensor.shape) * (not scheme.weights.symmetric))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder / "packed")
    save_file({n: t.contiguous() for n, t in model.state_dict().items()}, folder / "packed/model.safetensors")
    compressor.update_config(folder / "packed")
    compressor.decompress_model(model)
    with editing_weights(tiny_checkpoint("llama", folder / "plain", **SIZES)) as tensors:
        tensors.update({name: model.state_dict()[name].float() for name in tensors})
    return folder / "packed", folder / "plain"


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {}),
        ("W3A16", {"group_size": 64}),
        ("W8A16", {}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {"block_structure": [32, 64]}),
        ("MXFP4A16", {}),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes):
    assert_same_matrices(*compressed(tmp_path, preset, **changes))


def words(numbers, bits):
    """Each column's numbers as one run of bits, from the lowest up, cut into 32-bit words."""
    digits = numbers.T[..., None] >> torch.arange(bits) & 1
    return (digits.reshape(len(digits), -1, 32) << torch.arange(32)).sum(2).int().T


def awq(codes, zeros, groups, config):
    def by_output(numbers):
        return words(numbers.unflatten(1, (-1, 4, 2)).mT.flatten(1).T, 4).T

    return {"qweight": by_output(codes), "qzeros": by_output(zeros)}


def gptq(codes, zeros, groups, config):
    bits, lowered = config["bits"], int(config.get("checkpoint_format") != "gptq_v2")
    tensors = {"qweight": words(codes, bits), "qzeros": words((zeros.T - lowered) % 2**bits, bits).T}
    if "meta" in config:
        tensors["qzeros"] = words(zeros.T, bits).T - 0x11111111
    return tensors | {"g_idx": groups.int()}


def quantized(folder, family, config, **sizes):
    packed, plain = (tiny_checkpoint(family, folder / name, **SIZES | sizes) for name in ("packed", "plain"))
    edit_config(packed, quantization_config=config)
    torch.manual_seed(0)
    levels = 2 ** config["bits"]
    with editing_weights(packed) as tensors, editing_weights(plain) as widened:
        for name in [n for n in tensors if n.endswith(("_proj.weight", "c_attn.weight", "key_value.weight"))]:
            inputs, outputs = (tensors.pop(name) if family == "gpt2" else tensors.pop(name).T).shape
            groups = torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)
            groups //= config["group_size"] if config["group_size"] > 0 else inputs
            codes = torch.randint(levels, (inputs, outputs))
            zeros = torch.randint(levels, (int(groups.max()) + 1, outputs))
            zeros = zeros.fill_(levels // 2) if config.get("sym") else zeros
            scales = ((torch.rand(zeros.shape) + 1) * 0.2 / levels).half()
            parts = {"awq": awq, "gptq": gptq}[config["quant_method"]](codes, zeros, groups, config)
            tensors |= {name.replace("weight", k): v for k, v in (parts | {"scales": scales}).items()}
            tensors.setdefault(name.replace("weight", "bias"), torch.zeros(outputs))
            weight = (codes - zeros[groups]) * scales[groups].float()
            widened[name] = weight if family == "gpt2" else weight.T
    return packed, plain


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", AWQ),
        ("gpt_neox", AWQ),
        ("llama", GPTQ),
        ("gpt2", GPTQ),
        ("llama", GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
        ("llama", GPTQ | {"sym": True, "desc_act": False, "group_size": 128}),
        ("llama", GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("llama", GPTQ | {"bits": 3, "group_size": 96}),
        ("llama", GPTQ | {"bits": 2, "group_size": 8, "desc_act": False}),
    ],
)
def test_awq_and_gptq(tmp_path, family, config):
    packed, plain = quantized(tmp_path, family, config)
    assert_same_matrices(packed, plain)
    assert_matches(packed, plain)


def test_experts_that_each_have_their_own_order(tmp_path):
    assert_matches(*quantized(tmp_path, "qwen3_moe", GPTQ, moe_intermediate_size=64, mlp_only_layers=[]))


def test_a_rank_cuts_a_group_and_keeps_it_packed(tmp_path):
    packed, _ = quantized(tmp_path, "llama", AWQ | {"group_size": 128})
    groups = [band[:].group for band in bands(packed, rank=1, size=4)[1:-1]]
    assert groups == [128, 128, 128, 32, 128, 128, 64]


def test_the_older_file_of_settings(tmp_path):
    packed, plain = quantized(tmp_path, "llama", GPTQ)
    edit_config(packed, drop=["quantization_config"])
    (packed / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": false}')
    assert_same_matrices(packed, plain)


@pytest.mark.parametrize("part", ["qzeros", "g_idx"])
def test_parts_that_do_not_agree(tmp_path, part):
    packed, _ = quantized(tmp_path, "llama", GPTQ)
    with editing_weights(packed) as tensors:
        tensors[f"model.layers.0.mlp.up_proj.{part}"] = tensors[f"model.layers.0.mlp.down_proj.{part}"]
    with refused("The tensors that go with model.layers.0.mlp.up_proj.qweight"):
        Checkpoint(packed)
