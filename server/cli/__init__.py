"""The `tailrace` command."""

import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from tailrace.models.errors import CheckpointError
from tailrace.server.bench.workloads import BenchError
from tailrace.server.cli.batch import batch
from tailrace.server.cli.bench import bench
from tailrace.server.cli.chat import chat
from tailrace.server.cli.perplexity import perplexity
from tailrace.server.cli.serve import serve
from tailrace.server.cli.vllm_flags import VllmCommand
from tailrace.server.messages import EngineError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, chat, batch, perplexity, bench):
    app.command(cls=VllmCommand)(command)


def print_version(asked: bool) -> None:
    if asked:
        print(f"tailrace {metadata.version('tailrace')}")
        raise typer.Exit


@app.callback()
def tailrace(
    version: Annotated[
        bool, typer.Option("--version", "-v", callback=print_version, help="Print the version.")
    ] = False,
) -> None:
    """A fast, deterministic and readable inference server for language models."""


def main() -> None:
    try:
        app(prog_name="tailrace")
    except (BenchError, CheckpointError, EngineError) as error:
        logging.getLogger("tailrace").error("Error: %s", error)
        sys.exit(1)
