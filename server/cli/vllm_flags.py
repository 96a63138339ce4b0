"""Rewrites a command line that was written for `vllm serve` into the flags that Typer parses."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from tailrace.server.cli.files import read_text

FLAG = re.compile(r"--?[A-Za-z]")
ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "--tensor-parallel": "--tensor-parallel-size",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
}
VALUE_ALIASES = {("--dtype", "half"): "float16", ("--dtype", "float"): "float32"}
LISTS = {"--served-model-name", "--api-key", "--allowed-origins", "--allowed-hosts", "--lora-modules"}

# What the checkpoint tells us, what is always on, and what tunes parts that only vLLM has. A flag that would
# change the answers, such as --logits-processors, is not among them.
NEEDLESS_SWITCHES = re.compile(
    r"--(no-)?(trust-remote-code|async-scheduling|language-model-only"
    r"|enable-(auto-tool-choice|chunked-prefill|reasoning|expert-parallel|prompt-tokens-details)"
    r"|enable-(request-id-headers|log-requests|lora)|fully-sharded-loras"
    r"|disable-(log-requests|log-stats|uvicorn-access-log|custom-all-reduce|cascade-attn))"
)
NEEDLESS_OPTIONS = re.compile(
    r"--((tool-call|reasoning|tool)-parser(-plugin)?|tokenizer-mode|config-format|model-impl|task|runner"
    r"|(speculative|compilation|structured-outputs)-config|(guided-decoding|attention|distributed-executor)-backend"
    r"|chat-template-content-format|swap-space|block-size|max-seq-len-to-capture|max-cudagraph-capture-size"
    r"|limit-mm-per-prompt|mm-[\w-]+|media-io-kwargs|allowed-local-media-path|mamba-[\w-]+"
    r"|max-(cpu-)?loras|max-lora-rank|lora-(dtype|extra-vocab-size)|uvicorn-log-level|seed)"
)
NEEDLESS_VALUES = {
    "--quantization": r"(awq|gptq)(_marlin)?|fp8|gguf|mxfp4|compressed-tensors|moe_wna16",
    "--load-format": r"safetensors|pt|gguf|mistral|hf",
    "--kv-cache-dtype": r"fp8\w*",
    "--pipeline-parallel-size": r"1",
    "--data-parallel-size": r"1",
}


class Flag(NamedTuple):
    name: str
    values: list[str]
    key: str = ""  # the rest of a dotted name, which sets one member of a JSON value

    @classmethod
    def spelled(cls, spelling: str, values: list[str]) -> "Flag":
        name, dot, key = spelling.partition(".")
        name = name.replace("_", "-")
        name, _, key = (ALIASES.get(name, name) + dot + key).partition(".")
        return cls(name, values, key)


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = options_of(self)
        flags, positionals = split(args, own)
        flags = with_config_files(flags, own)
        models = [flag.values[0] for flag in flags if flag.name == "--model" and flag.values]
        if len(positionals) < sum(
            one.param_type_name == "argument" and one.nargs == 1 for one in self.params
        ):
            positionals = (models[-1:] or take_model_from_list(flags)) + positionals
        flags = [flag for flag in flags if flag.name != "--model"]
        needless = [flag for flag in flags if is_needless(flag, own)]
        words = [word for flag in join_keys(flags) if not is_needless(flag, own) for word in spell(flag)]
        rest = super().parse_args(ctx, [*words, "--", *positionals])
        if needless:
            names = dict.fromkeys(" ".join([flag.name, *flag.values])[:60] for flag in needless)
            logging.getLogger("tailrace").warning(
                "Ignoring what tailrace does not need: %s", ", ".join(names)
            )
        return rest


def options_of(command: Any) -> dict[str, Any]:
    options = (one for one in command.params if one.param_type_name == "option")
    return {name: one for one in options for name in (*one.opts, *one.secondary_opts)}


def takes_value(name: str, own: Mapping[str, Any]) -> bool:
    if name in own:
        return not own[name].is_flag
    return name == "--model" or name in NEEDLESS_VALUES or bool(NEEDLESS_OPTIONS.fullmatch(name))


def is_needless(flag: Flag, own: Mapping[str, Any]) -> bool:
    if flag.name in NEEDLESS_VALUES:
        return bool(re.fullmatch(NEEDLESS_VALUES[flag.name], "".join(flag.values)))
    return flag.name not in own and any(
        kind.fullmatch(flag.name) for kind in (NEEDLESS_SWITCHES, NEEDLESS_OPTIONS)
    )


def split(args: list[str], own: Mapping[str, Any]) -> tuple[list[Flag], list[str]]:
    flags: list[Flag] = []
    positionals: list[str] = []
    words = args[::-1]
    while words:
        word = words.pop()
        if word == "--":
            return flags, positionals + words[::-1]
        if not FLAG.match(word):
            positionals.append(word)
            continue
        spelling, equals, value = word.partition("=")
        flags.append(flag := Flag.spelled(spelling, [value] if equals else []))
        if not equals and takes_value(flag.name, own):
            if not words:
                raise typer.BadParameter("it needs a value.", param_hint=flag.name)
            flag.values.append(words.pop())
            is_list = flag.name in LISTS and flag.name in own and own[flag.name].multiple
            while is_list and words and not words[-1].startswith("-"):
                flag.values.append(words.pop())
    return flags, positionals


def take_model_from_list(flags: list[Flag]) -> list[str]:
    """In `--api-key KEY MODEL`, the list has swallowed the model."""
    lists = [flag for flag in flags if len(flag.values) > 1]
    if not lists or any(flag.name == "--models" for flag in flags):
        return []
    if len(lists[0].values) > 2:  # a guess could make a model's name a key
        raise typer.BadParameter(
            "it takes several values, so put the models before it.", param_hint=lists[0].name
        )
    return [lists[0].values.pop()]


def with_config_files(flags: list[Flag], own: Mapping[str, Any]) -> list[Flag]:
    """The command line wins over a file."""
    given = {flag.name for flag in flags if not flag.key}
    paths = (Path(flag.values[0]) for flag in flags if flag.name == "--config")
    saved = [flag for path in paths for flag in saved_flags(read_config(path), own) if flag.name not in given]
    return saved + [flag for flag in flags if flag.name != "--config"]


def read_config(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except (OSError, yaml.YAMLError) as error:
        raise typer.BadParameter(f"cannot read {path}: {error}", param_hint="--config") from error
    if not isinstance(settings, dict):
        raise typer.BadParameter(f"{path} must hold lines like `port: 8000`.", param_hint="--config")
    return settings


def saved_flags(settings: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[Flag]:
    for name, value in settings.items():
        flag = Flag.spelled(f"--{name}", [])
        if isinstance(value, bool) and not takes_value(flag.name, own):
            if value or f"--no-{flag.name[2:]}" in own:
                yield flag if value else Flag(f"--no-{flag.name[2:]}", [])
        elif value is False and not flag.key:
            yield flag._replace(values=["off"])  # which YAML reads as a boolean
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield flag._replace(
                values=[json.dumps(one) if isinstance(one, dict | bool) else str(one) for one in items]
            )


def join_keys(flags: list[Flag]) -> list[Flag]:
    """`--flag.a.b 1` becomes `--flag '{"a": {"b": 1}}'`, together with the flag's other members."""
    objects: dict[str, Any] = {flag.name: {} for flag in flags if flag.key}
    for flag in (flag for flag in flags if flag.name in objects):
        value = json_or_text("".join(flag.values))
        for key in reversed(flag.key.split(".") if flag.key else []):
            value = {key: value}
        objects[flag.name] = merged(objects[flag.name], value)
    joined = [Flag(name, [json.dumps(value)]) for name, value in objects.items()]
    return [flag for flag in flags if flag.name not in objects] + joined


def merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def spell(flag: Flag) -> list[str]:
    values, name = flag.values, f"{flag.name}.{flag.key}" if flag.key else flag.name
    if flag.name == "--allowed-origins" and isinstance(origins := json_or_text(values[0]), list):
        values = origins
    return [f"{name}={VALUE_ALIASES.get((flag.name, value), value)}" for value in values] or [name]
