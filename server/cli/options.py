"""The flags that choose a model and set up its engine, for every command that runs one."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Annotated, Any

import typer

from tailrace.server.service.choice import FLAG_FIELDS, ModelChoice

NO_MODEL = ModelChoice.of("")
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size(least: int = 1) -> dict[str, Any]:
    def parse(text: str) -> int | None:
        if text in ("auto", "-1"):
            return None
        match = re.fullmatch(r"(\d{1,20}(?:\.\d+(?=\D))?)([kmgKMG]?)", text)
        if not match or (value := int(Decimal(match[1]) * UNITS[match[2]])) < least:
            raise typer.BadParameter(
                f"give auto, or a size of at least {least}: 8k is 8,000 and 8K is 8,192."
            )
        return value

    return {"parser": parse, "metavar": "SIZE"}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"this is not JSON: {error}.") from error
    if not isinstance(value, dict):
        raise typer.BadParameter("give a JSON object.")
    return value


JSON = {"parser": json_object, "metavar": "JSON"}
FLAGS: dict[str, dict[str, Any]] = {
    "revision": {"help": "Branch, tag or commit on Hugging Face."},
    "download_dir": {"help": "Where models are kept. By default, in HF_HOME."},
    "lora_modules": {"help": "LoRA adapters, which a request names as its model.", "metavar": "NAME=PATH"},
    "chat_template": {"help": "A Jinja file, instead of the model's own."},
    "default_chat_template_kwargs": {"help": "The template's variables, unless a request sets them.", **JSON},
    "generation_config": {"help": "Sampling defaults: auto for the model's, vllm for none, or a folder."},
    "override_generation_config": {"help": "Changes some of those defaults.", **JSON},
    "hf_overrides": {"help": "Changes values of config.json.", **JSON},
    "tokenizer": {"help": "Name or folder of another tokenizer."},
    "backend": {"help": "Kernels: Triton on a GPU, Numba on a CPU, or plain torch."},
    "dtype": {"help": "Precision. By default, none narrower than the checkpoint's."},
    "quantization": {"help": "Quantize the weights while loading them."},
    "max_model_len": {"help": "Context length. By default the model's, or what the cache holds.", **size(2)},
    "max_num_seqs": {"help": "Sequences in a batch.", "min": 1},
    "max_num_batched_tokens": {"help": "Tokens in a step.", **size()},
    "gpu_memory_utilization": {"help": "Share of the GPU's memory to use.", "min": 0.01, "max": 1},
    "kv_cache_memory_bytes": {"help": "Size of the cache. By default, it follows free memory.", **size()},
    "fill_kv_cache": {"help": "Keep finished requests' pages until the cache is full, on a CPU too."},
    "kv_cache_dtype": {"help": "Precision of the cache."},
    "tensor_parallel_size": {"help": "Devices to split the model over. Also -tp.", "min": 1},
    "enable_prefix_caching": {"help": "Compute a prefix that requests share only once."},
    "prompt_cache_dir": {"help": "Keep computed prompts in this folder, across restarts.", "metavar": "DIR"},
    "prompt_cache_bytes": {"help": "Size limit of that folder. By default, 10G.", **size()},
    "enforce_eager": {"help": "Do not record and replay steps."},
    "speculation": {"help": "Drafts, which never change the output. ngram keeps no quantized copy."},
    "load_format": {"help": "dummy makes random weights, for benchmarks."},
}


def parameter(name: str, kind: Any, info: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, info], default=default
    )


def engine_parameters() -> Iterator[inspect.Parameter]:
    option = functools.partial(typer.Option, rich_help_panel="Model and engine")
    # VllmCommand has replaced this one with the file's flags by the time that Typer parses.
    yield parameter("config", str | None, option(help="A YAML file of flags.", metavar="FILE"), None)
    for field in FLAG_FIELDS:
        yield parameter(field.name, field.type, option(**FLAGS.get(field.name, {})), field.default)


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a ModelChoice, with MODEL and the engine's flags.

    If that parameter has NO_MODEL as its default, MODEL may be left out, and is then empty.
    """

    @functools.wraps(command)
    def run(model: str, config: None, **given: Any) -> None:
        flags = {field.name: given.pop(field.name) for field in FLAG_FIELDS}
        command(ModelChoice.of(model, **flags), **given)

    choice, *own = inspect.signature(command).parameters.values()
    about = typer.Argument(
        help="A Hugging Face name, a folder or a GGUF file; NAME:Q4_K_M picks one. Also --model.",
        show_default=False,
    )
    parameters = [
        parameter("model", str, about, "" if choice.default is NO_MODEL else choice.empty),
        *(one.replace(kind=one.KEYWORD_ONLY) for one in own),
        *engine_parameters(),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
