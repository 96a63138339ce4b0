"""The models of one `tailrace serve`: those on its command line, or else those in its config file."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import typer

from tailrace.server.cli.options import with_engine_options
from tailrace.server.cli.vllm_flags import VllmCommand, options_of, saved_flags, spell
from tailrace.server.service.choice import ModelChoice

# These make sense for one model alone, so the command line gives them to its first.
PARTICULAR = {"revision", "tokenizer", "chat_template", "hf_overrides", "lora_modules"}
entry_app = typer.Typer(add_completion=False)


class NamedChoice(NamedTuple):
    names: Sequence[str]
    choice: ModelChoice


@entry_app.command(cls=VllmCommand)
@with_engine_options
def entry(choice: ModelChoice, served_model_name: Annotated[list[str] | None, typer.Option()] = None) -> None:
    """Declares what an entry of `models` may set."""


def parse_entry(text: str) -> dict[str, Any]:
    """Only what the entry sets itself."""
    settings = json.loads(text) if text.startswith("{") else {"model": text}
    if "name" in settings:
        settings["served-model-name"] = settings.pop("name")
    if "model" not in settings:
        raise typer.BadParameter("each entry of models needs a model.", param_hint="--config")
    command: Any = typer.main.get_command(entry_app)
    context = command.make_context(
        "models", [word for flag in saved_flags(settings, options_of(command)) for word in spell(flag)]
    )
    sources = {name: context.get_parameter_source(name).name for name in context.params}
    return {name: value for name, value in context.params.items() if sources[name] == "COMMANDLINE"}


def model_list(
    first: ModelChoice, more: Sequence[str], entries: Sequence[str], names: Sequence[str]
) -> list[NamedChoice]:
    """`first` has the command line's flags, and no model if that names none."""
    own = (
        [{"model": model} for model in (first.model, *more)]
        if first.model
        else list(map(parse_entry, entries))
    )
    if not own:
        raise typer.BadParameter("name a model, here or in a --config file.", param_hint="MODEL")
    shared = {name: value for name, value in first.flags.items() if name not in PARTICULAR}
    listed = []
    for index, settings in enumerate(own):
        given: dict[str, Any] = (shared if index else first.flags | {"served_model_name": names}) | settings
        served = given.pop("served_model_name", None) or [given["model"]]
        choice = ModelChoice.of(**given)
        listed.append(NamedChoice(choice.names(list(dict.fromkeys(served))), choice))
    [(name, count)] = Counter(name for one in listed for name in one.names).most_common(1)
    if count > 1:
        raise typer.BadParameter(f"two models are called {name}; give each a name in a --config file.")
    return listed
