"""GGUF files: their families, types of block, tokenizers and refusals."""

import json
import shutil
import struct
import subprocess
import sys
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification

from tailrace import LLM
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.formats.gguf.blocks import PACKED, decode
from tailrace.models.formats.gguf.header import Header
from tailrace.models.formats.gguf.settings import as_folder
from tailrace.models.formats.gguf.vocabulary import Vocabulary
from tailrace.models.hub import download
from tailrace.models.packing import is_quantized, plan_packing, weight_bytes
from tailrace.server.vocabulary import load_tokenizer
from tests.checkpoints import tiny_checkpoint
from tests.models.harness import TOKENS, assert_matches, load, logprobs, refused
from tests.models.llama_cpp import convert, random_blocks, read, source, write
from tests.models.matrices import assert_same_matrices, bands
from tests.models.test_pooling import pool, save, start

# Each family with a GGUF form, and the values that its files cannot state otherwise.
CONVERTIBLE = {
    "llama": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "smollm3": {},
    "phi": {"num_key_value_heads": 4},
    "phi3": {},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "gpt_neox": {},
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3": {"query_pre_attn_scalar": 24, "num_hidden_layers": 6, "layer_types": None},
    "gemma4": {},
    "gemma4_moe": {},
    "mixtral": {},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "gpt2": {},
    "ministral3": {},
    "gemma": {"hidden_act": "gelu_pytorch_tanh"},
    "granitemoe": {},
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_next": {},
}


@pytest.mark.parametrize("family", CONVERTIBLE)
def test_families(tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path / "model", **CONVERTIBLE[family])
    assert_matches(convert(folder), folder)


@pytest.mark.parametrize("family", ["llama3", "gemma4_moe", "qwen3_5_moe"])
def test_tensors_that_the_converter_fused(tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path / "model")
    assert_matches(convert(folder, fuse_qkv=True, fuse_gate_up_exps=True), folder)


@pytest.mark.parametrize("kind", PACKED, ids=lambda kind: kind.name)
def test_values_of_each_type(kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = np.random.default_rng(0).integers(256, size=(37, 3 * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(decode(data, kind).dequantize(), gguf.dequantize(data, kind))


def requantize(path, kinds):
    """A file whose matrices take these types in turn, and one with the same values in float32."""
    metadata, tensors = read(path)
    packed, plain, kinds = dict(tensors), dict(tensors), cycle(kinds)
    for seed, (name, data) in enumerate(tensors.items()):
        if data.ndim > 1 and data.shape[-1] % 256 == 0 and name.endswith("weight"):
            kind = next(kinds)
            packed[name] = random_blocks(data.shape, kind, seed), kind
            plain[name] = gguf.dequantize(*packed[name])
    return write(path.with_stem("packed"), metadata, packed), write(path.with_stem("plain"), metadata, plain)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@pytest.mark.parametrize(
    ("family", "sizes", "kinds"),
    [
        ("llama", WIDE, [*PACKED, Type.IQ3_XXS, Type.TQ2_0]),
        ("gpt_oss", WIDE | {"num_local_experts": 2}, [Type.MXFP4, Type.Q5_K, Type.Q4_0]),
        ("qwen3_5", WIDE | {"linear_value_head_dim": 128}, [Type.Q4_K]),
        ("gpt2", {"hidden_size": 256, "num_hidden_layers": 1}, [Type.Q6_K, Type.Q2_K]),
    ],
)
def test_mixed_types(tmp_path, family, sizes, kinds):
    packed, plain = requantize(convert(tiny_checkpoint(family, tmp_path / "model", **sizes)), kinds)
    assert_same_matrices(packed, plain)
    torch.testing.assert_close(logprobs(load(packed)), logprobs(load(plain)), atol=1e-3, rtol=0)
    widened = sum(isinstance(band[:], torch.Tensor) for band in bands(packed, 1, 2))
    assert widened == {"llama": 2, "gpt_oss": 0, "qwen3_5": 0, "gpt2": 0}[family]


def test_the_text_of_qwen3_vl(tmp_path):
    folder = tiny_checkpoint("qwen3", tmp_path / "model")
    metadata, tensors = read(convert(folder))
    renamed = {key.replace("qwen3.", "qwen3vl."): value for key, value in metadata.items()}
    assert_matches(
        write(tmp_path / "vl.gguf", renamed | {"general.architecture": "qwen3vl"}, tensors), folder
    )


def test_a_real_embedder(tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Où est le Café?", "Unbelievably, 2,048 pages."]
    folder = shutil.copytree(download(name), tmp_path / "model")
    with LLM(convert(folder, vocabulary=True), backend="reference") as llm:
        np.testing.assert_allclose(llm.embed(texts), SentenceTransformer(name).encode(texts), atol=1e-5)


@pytest.mark.parametrize("family", ["xlm-roberta", "distilbert"])
def test_classifiers(tmp_path, family):
    model = save(AutoModelForSequenceClassification, family, tmp_path / "model", num_labels=1)
    engine = start(convert(tmp_path / "model"), backend="reference")
    np.testing.assert_allclose(pool(engine, [TOKENS]), model(torch.tensor([TOKENS])).logits, atol=1e-4)


SEPARATOR = "\n__ggml_vocab_test__\n"
VOCABULARIES = "bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt"


@pytest.mark.parametrize("name", [*VOCABULARIES.split(), "phi-3", "qwen2", "qwen35", "refact", "starcoder"])
def test_the_ids_are_those_of_llama_cpp(name):
    file = source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_str(Vocabulary(Header(file)).definition())
    inputs, outputs = (file.with_suffix(f".gguf.{kind}").read_bytes().decode() for kind in ("inp", "out"))
    texts = inputs.removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in outputs.splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    if name != "bert-bge":
        assert tokenizer.decode_batch(expected, skip_special_tokens=False) == texts


PIECES = ["<|start|>", "<|end|>", "<|return|>", "<|call|>", "<think>", "a", "b", "ab", "Ġ", "[PAD9]"]
METADATA = {
    "general.architecture": "llama",
    "general.sampling.temp": 0.6,
    "llama.block_count": 1,
    "llama.context_length": 128,
    "llama.embedding_length": 256,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [3, 3, 3, 3, 4, 1, 1, 1, 1, 5],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
    "tokenizer.chat_template.tool_use": "tools",
}


@pytest.fixture
def small(tmp_path):
    """Writes a whole model, with some keys and tensors changed or, with None, left out."""
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    rows = {f"blk.0.{name}": 256 for name in matrices} | {"token_embd": len(PIECES)}
    whole = {f"{name}.weight": (random_blocks((n, 256), Type.Q4_0), Type.Q4_0) for name, n in rows.items()}
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        whole[f"{name}.weight"] = np.ones(256, np.float32)

    def make(metadata=(), tensors=(), name="model.gguf", **options):
        merged = METADATA | dict(metadata), whole | dict(tensors)
        kept = ({key: value for key, value in part.items() if value is not None} for part in merged)
        return write(tmp_path / name, *kept, **options)

    return make


def test_the_files_that_the_front_end_reads(small):
    with as_folder(small()) as folder:
        tokenizer = load_tokenizer(folder)
        generation = json.loads((folder / "generation_config.json").read_text())
    assert generation == {"temperature": 0.6, "eos_token_id": [2, 3]}
    assert len(tokenizer) == 9 and tokenizer.encode("ab<think> a<|end|>") == [0, 7, 4, 8, 5, 1]
    assert tokenizer.decode([0, 4, 7, 1], skip_special_tokens=True) == "<think>ab"
    chat = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|start|>a"
    assert tokenizer.apply_chat_template(chat, tools=[{}], tokenize=False) == "tools"
    assert not folder.exists()


def test_a_packed_file_is_counted_as_such_and_never_quantized_again(small):
    file = small()
    spec = Checkpoint(file).spec
    assert is_quantized(spec) and plan_packing(spec, "int8") == plan_packing(spec, None)
    assert weight_bytes(spec, torch.bfloat16) == pytest.approx(file.stat().st_size, rel=0.03)


def test_those_files_need_no_torch(small):
    code = (
        "import sys; from tailrace.models.formats.gguf.settings import as_folder\n"
        "from tailrace.server.vocabulary import load_tokenizer\n"
        f"with as_folder({str(small())!r}) as folder: load_tokenizer(folder); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_split_file_by_any_part_or_by_its_folder(small, tmp_path):
    whole = small(name="sha256-0123")
    small(split_max_tensors=4)
    parts = sorted(tmp_path.glob("model-*-of-00003.gguf"))
    assert download(tmp_path) == parts[0] and download(whole) == whole
    assert_same_matrices(parts[2], whole)
    assert Checkpoint(parts[0]).dtype == torch.bfloat16
    parts[1].unlink()
    with refused(f"Cannot read {parts[1]}"):
        Checkpoint(parts[0])
    with refused("is one of 3 parts"):
        Checkpoint(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "The GGUF architecture 'mamba' is not supported"),
        ({"general.architecture": "clip"}, {}, "is a vision projector"),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.attention.head_count": 0}, {}, "model.gguf has an invalid value"),
        ({}, {"blk.0.ffn_up.weight": None}, "lacks the weight layers.0.mlp.up_proj.weight"),
        ({}, {"blk.0.extra": np.ones(4, np.float32)}, "no place for the weight blk.0.extra"),
        ({}, {"output.weight": (np.ones((10, 292), np.uint8), Type.Q8_K)}, "GGUF type Q8_K, which is not"),
    ],
)
def test_refusals(small, metadata, tensors, cause):
    with refused(cause):
        Checkpoint(small(metadata, tensors))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "novel", "has the pre-tokenizer 'novel', which is not supported"),
        ("pre", None, "is too old to name its pre-tokenizer"),
        ("model", "rwkv", "has the tokenizer 'rwkv'"),
        ("merges", None, "lacks the key tokenizer.ggml.merges"),
    ],
)
def test_a_tokenizer_is_refused_unless_another_is_named(small, key, value, cause):
    file = small({f"tokenizer.ggml.{key}": value})
    with refused(cause), as_folder(file):
        pass
    with as_folder(file, tokenizer=False) as folder:
        assert (folder / "generation_config.json").exists()


def test_damaged_files(small):
    file = small()
    whole = file.read_bytes()
    kind = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    for content, cause in [
        *((whole[:kept], f"({kept} bytes) is truncated") for kept in (0, 10, 300, kind, len(whole) - 1)),
        (b"<!doctype html><title>Not found</title>", "is not a GGUF file"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "is big-endian"),
        (whole[:kind] + struct.pack("<I", 137) + whole[kind + 4 :], "stored as GGUF type 137"),
    ]:
        file.write_bytes(content)
        with refused(cause):
            Checkpoint(download(file))
