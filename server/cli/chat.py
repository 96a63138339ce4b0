"""`tailrace chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from tailrace.server.cli.options import ModelChoice, with_engine_options
from tailrace.server.cli.serve import prepare_process

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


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


@with_engine_options
def chat(
    choice: ModelChoice,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="By default, the checkpoint's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeatable.")] = None,
) -> None:
    """Chat with a model in the terminal."""
    prepare_process(choice)
    from tailrace.server.llm import LLM
    from tailrace.server.text.request import RequestError

    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    with LLM(choice) as llm:
        typer.secho("Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D leaves.", dim=True, err=True)
        for line in typed_lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = show(llm.stream(asked, temperature=temperature, max_tokens=max_tokens, seed=seed))
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise SystemExit(f"Error: {error}") from error
                typer.secho(f"{error} Type /clear to start over.", fg="red", err=True)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]
