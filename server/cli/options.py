"""The flags that choose a model and set up its engine, for every command that runs one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from tailrace.server.messages import EngineConfig
from tailrace.server.service.choice import ModelChoice
from tailrace.server.service.progress import loading_progress  # noqa: F401

ENGINE_FIELDS = {field.name for field in dataclasses.fields(EngineConfig)} - {"model", "hf_overrides"}
ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "tokenizer": {"help": "Name or folder of another tokenizer."},
    "backend": {"help": "Kernels: Triton on a GPU, Numba on a CPU, or plain torch."},
    "dtype": {"help": "Precision. By default, none narrower than the checkpoint's."},
    "quantization": {"help": "Quantize the weights while loading them."},
    "max_model_len": {"help": "Context length. By default the model's, or what the cache holds.", "min": 2},
    "max_num_seqs": {"help": "Sequences in a batch.", "min": 1},
    "max_num_batched_tokens": {"help": "Tokens in a step.", "min": 1},
    "gpu_memory_utilization": {"help": "Share of the GPU's memory to use.", "min": 0.01, "max": 1},
    "kv_cache_memory_bytes": {"help": "Size of the cache. By default, it follows free memory.", "min": 1},
    "kv_cache_dtype": {"help": "Precision of the cache."},
    "tensor_parallel_size": {"help": "Devices to split the model over.", "min": 1},
    "enable_prefix_caching": {"help": "Compute a prefix that requests share only once."},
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
    yield parameter("revision", str | None, option(help="Branch, tag or commit on Hugging Face."), None)
    yield parameter(
        "chat_template", str | None, option(help="A Jinja file, instead of the model's own."), None
    )
    for field in dataclasses.fields(EngineConfig):
        if field.name in ENGINE_FIELDS:
            yield parameter(field.name, field.type, option(**ENGINE_FLAGS.get(field.name, {})), field.default)


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a ModelChoice, with MODEL and the engine's flags."""

    @functools.wraps(command)
    def run(model: str, revision: str | None, chat_template: str | None, **given: Any) -> None:
        config = EngineConfig(model, **{name: given.pop(name) for name in ENGINE_FIELDS})
        command(ModelChoice(config, revision, chat_template), **given)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [
        parameter("model", str, typer.Argument(help="A Hugging Face name, or a folder.")),
        *(one.replace(kind=one.KEYWORD_ONLY) for one in own),
        *engine_parameters(),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
