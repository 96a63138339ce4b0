"""The `tailrace` command."""

import logging
import sys

import typer

from tailrace.models.errors import CheckpointError
from tailrace.server.bench.workloads import BenchError
from tailrace.server.cli.batch import batch
from tailrace.server.cli.bench import bench
from tailrace.server.cli.chat import chat
from tailrace.server.cli.perplexity import perplexity
from tailrace.server.cli.serve import serve
from tailrace.server.messages import EngineError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
for command in (serve, chat, batch, perplexity, bench):
    app.command()(command)


@app.callback()
def tailrace() -> None:
    """A fast, deterministic and readable inference server for language models."""


def main() -> None:
    try:
        app(prog_name="tailrace")
    except (BenchError, CheckpointError, EngineError) as error:
        logging.getLogger("tailrace").error("Error: %s", error)
        sys.exit(1)
