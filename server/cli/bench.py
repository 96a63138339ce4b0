"""`tailrace bench`."""

import json
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tailrace.server.bench.workloads import WORKLOADS, Corpus
from tailrace.server.cli.files import read_text
from tailrace.server.cli.options import with_engine_options
from tailrace.server.service.choice import ModelChoice


def size(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=text, rich_help_panel="Sizes, instead of each workload's own")


@with_engine_options
def bench(
    choice: ModelChoice,
    url: Annotated[
        str | None,
        typer.Option(help="An OpenAI-compatible server of MODEL. By default, an engine in this process."),
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TAILRACE_API_KEY", help="That server's key.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"One of {', '.join(WORKLOADS)}. May be repeated. By default, all."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Cut the prompts from this file.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes where in the text the prompts start.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    clients: Annotated[int | None, size("Requests in flight.")] = None,
    requests: Annotated[int | None, size("Requests in all.")] = None,
    prompt_tokens: Annotated[int | None, size("Tokens of each request's own prompt.")] = None,
    output_tokens: Annotated[int | None, size("Tokens that each request generates.")] = None,
    shared_tokens: Annotated[int | None, size("Tokens of a prefix that all share.", least=0)] = None,
) -> None:
    """Measure throughput and latency."""
    import rich

    from tailrace.models.formats.gguf.settings import as_folder
    from tailrace.models.hub import download
    from tailrace.server.bench.measure import figures_table, measure
    from tailrace.server.bench.prose import prose
    from tailrace.server.bench.remote import RemoteTarget
    from tailrace.server.bench.stepped import EngineTarget
    from tailrace.server.text.tokenizer import Tokenizer

    if unknown := set(workload or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(WORKLOADS)}", param_hint="--workload")
    source = read_text(text) if text else prose()
    target = RemoteTarget(url, choice.model, api_key) if url else EngineTarget(choice.download())
    path = download(choice.config.tokenizer or choice.model, weights=False, cache_dir=choice.download_dir)
    with as_folder(path) as folder:
        tokens = Tokenizer(folder, folder).encode(source)
    # A random start keeps a second run out of the server's prefix cache.
    corpus = Corpus(tokens, random.Random(seed).randint(0, len(tokens)))

    sizes = {"clients": clients, "requests": requests, "prompt_tokens": prompt_tokens}
    sizes |= {"output_tokens": output_tokens, "shared_tokens": shared_tokens}
    given = {name: value for name, value in sizes.items() if value is not None}
    plans = {name: replace(WORKLOADS[name], **given) for name in workload or WORKLOADS}
    for name, plan in plans.items():
        if target.context and (fitted := plan.within(target.context)) != plan:
            typer.echo(
                f"The prompts of {name} are cut to fit a context of {target.context} tokens.", err=True
            )
            plans[name] = fitted
    figures = {name: measure(target, corpus, plan, name) for name, plan in plans.items()}
    if as_json:
        print(
            json.dumps(
                {name: {"workload": asdict(plans[name])} | asdict(figures[name]) for name in plans}, indent=1
            )
        )
    else:
        rich.print(figures_table(figures))
