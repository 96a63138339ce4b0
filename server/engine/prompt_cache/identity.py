"""A digest of all that a page's content depends on, apart from the request."""

import os
from dataclasses import asdict
from hashlib import file_digest, sha256
from importlib.metadata import version
from pathlib import Path

import torch
from xxhash import xxh3_128

import tailrace
from tailrace.models.folder import weight_files
from tailrace.models.formats.gguf.files import parts
from tailrace.server.engine.startup.backends import backend_name
from tailrace.server.engine.startup.loading import LoadedModel

# Every other field of the config counts, so that a new one is safe until it is listed here.
WITHOUT_EFFECT = {
    "model",  # its files count, and not their place
    "tokenizer",
    "adapters",  # a digest of its own is in the salt of each request
    "max_model_len",  # counts as it was resolved
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "fill_kv_cache",
    "enforce_eager",
    "speculation",
    "prompt_cache_dir",
    "prompt_cache_bytes",
}
SOURCES = ("kernels", "models", "server/engine", "server/scheduler")
LIBRARIES = ("numpy", "torch", "transformers")


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


# Now, since an upgrade may replace the sources while the weights load.
CODE = [
    xxh3_128(path.read_bytes()).hexdigest()
    for folder in SOURCES
    for path in sorted((Path(tailrace.__file__).parent / folder).rglob("[!.]*.py"))
]


def checkpoint_files(path: Path, dummy: bool) -> list[Path]:
    if path.is_file():
        return [path.with_name(name) for name in parts(path.name)]
    names = os.listdir(path)
    weights = [] if dummy else weight_files(path, names, str(path))
    return [path / name for name in ("config.json", "quantize_config.json", *weights) if name in names]


def machine(loaded: LoadedModel) -> list[object]:
    """The instructions that the kernels run on, and the compiler that chose them."""
    device, backend = loaded.model.kernels.device, backend_name(loaded.config)
    facts: list[object] = [backend, torch.backends.cpu.get_cpu_capability()]
    if backend == "cpu":
        from tailrace.kernels.cpu.code_cache import BUILD

        facts.append(BUILD)
    if backend == "triton":
        facts.append(version("triton"))
    if device.type == "cuda":
        facts += [torch.cuda.get_device_name(device), torch.version.cuda]
    return facts


def model_identity(loaded: LoadedModel) -> bytes:
    config = loaded.config
    settings = {name: value for name, value in asdict(config).items() if name not in WITHOUT_EFFECT}
    files = map(content_digest, checkpoint_files(Path(config.model), config.load_format == "dummy"))
    facts = settings, loaded.max_model_len, [*files], machine(loaded), CODE, [*map(version, LIBRARIES)]
    return sha256(repr(facts).encode()).digest()
