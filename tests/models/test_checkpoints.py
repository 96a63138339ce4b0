"""Checkpoints load as they are found in the wild."""

import json

import pytest
import torch
import transformers
from torch.nn import functional

from tailrace.models.checkpoint import Checkpoint
from tailrace.models.config import PARSED_AS, read_config
from tests.checkpoints import (
    FAMILIES,
    ROPE_THRESHOLD,
    STRETCHED,
    WINDOW,
    model_logprobs,
    randomize,
    tiny_checkpoint,
    tiny_config,
    tiny_model,
)
from tests.models.harness import TOKENS, assert_matches, editing_weights, load, logprobs

LONGROPE = FAMILIES["phi3"]["rope_parameters"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "n_inner": 50}),
        ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
        ("gpt_oss", {"swiglu_limit": 1.5}),
        ("phi", {"tie_word_embeddings": True}),
        ("phi3", {"sliding_window": WINDOW}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_config_options(tmp_path, family, options):
    assert_matches(tiny_checkpoint(family, tmp_path, **options))


@pytest.mark.parametrize(
    ("family", "drop", "changes"),
    [
        ("llama", ["rope_parameters", "head_dim"], {"rope_theta": 300, "rope_scaling": None}),
        (
            "llama",
            ["rope_parameters"],
            {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        ),
        ("llama", [], {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}),
        ("llama", ["dtype"], {"torch_dtype": "float32", "sliding_window": 8}),
        ("gpt_neox", ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("phi3", ["rope_parameters"], {"rope_scaling": {**LONGROPE, "rope_type": "su"}}),
        ("qwen2", [], {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}),
        (
            "gemma3",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2},
        ),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 32}),
    ],
)
def test_old_and_new_config_spellings(edited, family, drop, changes):
    assert_matches(edited(family, drop, **changes))


@pytest.mark.parametrize(("model_type", "stand_in"), PARSED_AS.items())
def test_a_stand_in_config_has_the_same_defaults(model_type, stand_in):
    own, other = (transformers.AutoConfig.for_model(name).to_dict() for name in (model_type, stand_in))
    assert {key for key in own if own[key] != other.get(key)} == {"model_type", "head_dim", "pretraining_tp"}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    "stated", [{"rope_parameters": {"rope_theta": 300.0}}, {"rope_theta": 300.0, "rope_scaling": None}]
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 300.0}),
        ({"text_config": {"rope_parameters": YARN}}, YARN | {"rope_theta": 300.0}),
        ({"rope_theta": 70.0}, {"rope_type": "default", "rope_theta": 70.0}),
    ],
)
def test_overrides_of_rope_in_either_spelling(stated, overrides, expected):
    assert read_config({"model_type": "qwen3"} | stated, overrides).text.rope_parameters == expected


def test_config_saved_by_a_windows_editor(edited, saved):
    path = edited("llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert_matches(path.parent, saved("llama"))


def test_context_limits(edited, saved):
    stretched = edited("qwen3", max_position_embeddings=128)
    assert Checkpoint(stretched).spec.max_positions == 128 * STRETCHED["factor"]
    assert Checkpoint(saved("phi3")).spec.rotary_switch == ROPE_THRESHOLD
    assert Checkpoint(saved("llama")).spec.rotary_switch is None


def test_shards_with_other_files_beside_them(tmp_path, saved):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="60KB")
    for name in ("training_args.bin", "consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_bytes(b"not the weights")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert_matches(tmp_path, saved("llama"))


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (1, False), (3, True)])
def test_bin_files(tmp_path, saved, shards, zipped):
    model = tiny_model("opt")
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    files = {
        name: f"part{i % shards}.bin" if shards > 1 else "pytorch_model.bin" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_matches(tmp_path, saved("opt"))


def test_base_model_names_and_old_buffers(edited, saved):
    folder = edited("gpt2")
    with editing_weights(folder) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    assert_matches(folder, saved("gpt2"))


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_tied_head_that_was_saved_is_stored_once(edited, saved, keep_embedding):
    folder = edited("llama3")
    with editing_weights(folder) as tensors:
        take = tensors.get if keep_embedding else tensors.pop
        tensors["lm_head.weight"] = take("model.embed_tokens.weight")
    model = load(folder)
    assert model.parameters.linears[model.spec.head] is model.parameters.linears[model.spec.embedding]
    assert_matches(folder, saved("llama3"))


def test_head_that_differs_is_used_though_the_config_ties_it(edited):
    assert_matches(edited("llama", tie_word_embeddings=True))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_stacked_experts(tmp_path, saved, family):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in Checkpoint(tmp_path).tensors.entries)
    assert_matches(tmp_path, saved(family))


def test_gemma4_keeps_keys_and_values_of_layers_that_borrow_them(edited, saved):
    folder = edited("gemma4")
    with editing_weights(folder) as tensors:
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.2.self_attn.{name}.weight"] = tensors[
                f"model.layers.0.self_attn.{name}.weight"
            ]
    assert_matches(folder, saved("gemma4"))


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}


@pytest.mark.parametrize(
    ("model_type", "family", "vision"),
    [
        ("gemma3", "gemma3", VISION),
        ("gemma4", "gemma4", VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}),
        ("mistral3", "mistral", VISION),
        ("mistral3", "ministral3", VISION),
        ("qwen3_vl", "qwen3", QWEN_VISION | {"deepstack_visual_indexes": [0]}),
        ("qwen3_5", "qwen3_5", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", QWEN_VISION),
    ],
)
def test_text_part_of_a_multimodal_checkpoint(tmp_path, model_type, family, vision):
    text = tiny_config(family)
    if model_type == "qwen3_vl":
        sections = {"mrope_section": [4, 4, 4], "mrope_interleaved": True}
        text = tiny_config(
            family, model_type="qwen3_vl_text", rope_parameters=text.rope_parameters | sections
        )
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision))
    model = randomize(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logprobs(load(tmp_path)), model_logprobs(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stacked", [False, True])
def test_block_scaled_fp8(tmp_path, stacked):
    rows, columns = 16, 32
    plain, packed = tmp_path / "plain", tmp_path / "packed"
    model = tiny_model("qwen3_moe")
    model.save_pretrained(plain, save_original_format=not stacked)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [rows, columns]}
    model.save_pretrained(packed, save_original_format=not stacked)
    with editing_weights(plain) as widened, editing_weights(packed) as tensors:
        for name in [name for name in tensors if "_proj" in name]:
            weight = tensors[name]
            scales = functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
            spread = torch.kron(scales, torch.ones(rows, columns))[
                ..., : weight.shape[-2], : weight.shape[-1]
            ]
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            widened[name] = tensors[name].float() * spread
    assert_matches(packed, plain)


def test_mxfp4_experts(mxfp4):
    assert_matches(*mxfp4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_is_what_the_tensors_are_stored_in(edited, dtype):
    folder = edited("llama", dtype="float32")
    with editing_weights(folder) as tensors:
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items() if tensor.ndim == 2})
    assert Checkpoint(folder).dtype == dtype
