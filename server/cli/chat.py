"""`tailrace chat`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

from tailrace.server.cli.options import NO_MODEL, with_engine_options
from tailrace.server.cli.serve import download, prepare_process
from tailrace.server.service.choice import ModelChoice

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them
Messages = list[dict[str, str]]


def typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  (importing it gives `input` editing and history)

    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("\n> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line


def show(reply: Iterator[str]) -> str:
    """Prints a reply until it ends or the user presses Ctrl-C, and returns what was printed."""
    pieces = []
    with suppress(KeyboardInterrupt):
        for piece in reply:
            pieces.append(piece)
            print(CONTROLS.sub("", piece), end="", flush=True)
    print()
    return "".join(pieces)


def converse(answer: Callable[[Messages], Iterator[str]], opening: Messages) -> None:
    from tailrace.server.text.request import RequestError

    typer.secho("Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D leaves.", dim=True, err=True)
    history = opening
    for line in typed_lines():
        if line == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": show(answer(asked))}]
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            typer.secho(f"{CONTROLS.sub('', str(error))} Type /clear to start over.", fg="red", err=True)


@with_engine_options
def chat(
    choice: ModelChoice = NO_MODEL,
    url: Annotated[
        str | None, typer.Option(help="Chat with this server, by default with its first model.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TAILRACE_API_KEY", help="That server's key.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="By default, the checkpoint's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeatable.")] = None,
) -> None:
    """Chat with a model in the terminal."""
    from tailrace.server.cli.remote import RemoteModel
    from tailrace.server.text.request import RequestError

    opening = [{"role": "system", "content": system}] if system else []
    options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    try:
        if url:
            converse(
                partial(RemoteModel(url, choice.model, api_key).stream, **options),
                opening,
            )
        elif choice.model:
            download(choice)
            prepare_process()
            from tailrace.server.llm import LLM

            with LLM(choice) as llm:
                converse(partial(llm.stream, **options), opening)
        else:
            raise typer.BadParameter("name a model, or a server with --url.")
    except RequestError as error:
        raise SystemExit(f"Error: {CONTROLS.sub('', str(error))}") from error
