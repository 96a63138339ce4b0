"""llama.cpp's own converter, run from its source folder, and a way to change the files that it writes."""

import importlib
import json
import os
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from tests.programs import missing


def source():
    return Path(os.environ.get("LLAMA_CPP") or missing("needs llama.cpp's source folder in LLAMA_CPP"))


@cache
def converter():
    """It brings its own version of `gguf`, which must not replace the installed one."""

    def forget_gguf():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "gguf"}

    with mock.patch.object(sys, "path", [str(source() / "gguf-py"), *sys.path, str(source())]):
        installed = forget_gguf()
        try:
            return importlib.import_module("conversion")
        finally:
            forget_gguf()
            sys.modules.update(installed)


def convert(folder, vocabulary=False, **options):
    """A float32 file beside the folder."""
    config = json.loads((folder / "config.json").read_text())
    if not vocabulary:  # Gemma's converter counts the tokens all the same
        tokens = {"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokens))
    kind = converter().get_model_class(config["architectures"][0])
    with mock.patch.object(kind, "no_mtp", True, create=True):
        model = kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf"), eager=True, **options)
        model = getattr(model, "impl", model)  # Mistral 3's hands its work on
        # It knows only the older spellings of these.
        model.hparams.setdefault("rotary_pct", model.rope_parameters.get("partial_rotary_factor"))
        model.hparams.setdefault("n_ctx", config.get("n_positions"))
        if not vocabulary:
            model.set_vocab = lambda: None
        model.write()
    return model.fname_out


def write(path, metadata, tensors, **options):
    """`tensors` maps a name to floats, or to bytes and their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}


def random_blocks(shape, kind, seed=0):
    """Random bytes, of which those blocks are kept whose values are as large as weights."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(256, size=(4096, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    chosen = generator.choice(blocks[(largest > 0.02) & (largest < 0.5)], np.prod(shape) // values)
    return chosen.reshape(*shape[:-1], -1)
