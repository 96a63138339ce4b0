"""Whatever stops start-up says why in one sentence."""

import json
import pathlib

import pytest
import torch

from tests.checkpoints import tiny_model
from tests.models.harness import editing_weights, load, refused

NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("llama", {"model_type": None}, "None is not supported"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' quantization"),
        ("llama", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "awq with 'gemv'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "RoPE of type 'spiral'"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("llama", {"head_dim": 17}, "17"),
        ("llama", {"hidden_act": "mish"}, "activation 'mish'"),
        ("llama", {"hidden_size": "72"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "3 key-value heads"),
        ("llama", {"num_hidden_layers": 0}, "without layers"),
        ("llama", {"num_hidden_layers": 1}, "no place for the weight model.layers.1."),
        ("llama", {"num_hidden_layers": 3}, "lacks the weight layers.2."),
        ("llama", {"intermediate_size": 90}, "has shape [88, 72], but config.json implies [90, 72]"),
        ("llama", {"attention_bias": True}, "lacks the weight layers.0.self_attn.q_proj.bias"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "'chunked_attention'"),
        ("qwen3", {"layer_types": ["full_attention", "telepathy"]}, "telepathy"),
        ("gemma2", {"sliding_window": None}, "sliding_window"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mixtral", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_config_values(edited, family, changes, cause):
    with refused(cause):
        load(edited(family, **changes))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(NORM), "lacks the weight layers.1.input_layernorm.weight."),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the weight lm_head.weight."),
        (
            lambda tensors: tensors.update({"score.weight": tensors[NORM]}),
            "no place for the weight score.weight.",
        ),
        (lambda tensors: tensors.update({"norm.weight": tensors[NORM]}), "norm.weight twice"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.int8)}), "stored as torch.int8"),
    ],
)
def test_weights(edited, change, cause):
    folder = edited("llama")
    with editing_weights(folder) as tensors:
        change(tensors)
    with refused(cause):
        load(folder)


@pytest.fixture
def without_weights(edited):
    folder = edited("llama")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("kept", [0, 100, -1000])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_truncated_weights(without_weights, saved, file, kept):
    path = without_weights / file
    torch.save(tiny_model("llama").state_dict(), path)
    whole = path if path.suffix == ".bin" else saved("llama") / file
    path.write_bytes(whole.read_bytes()[:kept])
    with refused(f"{file} ({path.stat().st_size} bytes) is truncated"):
        load(without_weights)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"model_type": "lla', "not valid JSON"), ("[]", "JSON object")]
)
def test_broken_config(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    with refused(cause):
        load(tmp_path)


def test_missing_files(tmp_path, without_weights):
    with refused("config.json: No such file"):
        load(tmp_path)
    with refused("has no model.safetensors or pytorch_model.bin"):
        load(without_weights)
    index = {"weight_map": {NORM: "model-00002-of-00002.safetensors"}}
    (without_weights / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused("lacks the file model-00002-of-00002.safetensors"):
        load(without_weights)


def test_model_too_large_for_memory(saved):
    size = (saved("llama") / "model.safetensors").stat().st_size
    with refused("of memory is free"):
        load(saved("llama"), free_bytes=size * 0.9)
    assert load(saved("llama"), free_bytes=size * 0.9, quantization="int8").parameters


def test_code_from_a_checkpoint_never_runs(edited):
    folder = edited("llama", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    marker = folder / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    load(folder)

    class Marker:
        def __reduce__(self):
            return pathlib.Path.touch, (marker,)

    (folder / "model.safetensors").unlink()
    torch.save({NORM: Marker()}, folder / "pytorch_model.bin")
    with refused("holds more than tensors"):
        load(folder)
    assert not marker.exists()
