"""`tailrace serve`. Nothing heavy is imported until the engine's process has been started."""

import os
import resource
import signal
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from tailrace.server.api.http.logs import configure_logs
from tailrace.server.cli.options import ModelChoice, loading_progress, with_engine_options
from tailrace.server.messages import EngineError


def claim_port(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is reported before a long download."""
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise EngineError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    return listener


def prepare_process(choice: ModelChoice) -> None:
    """For the front end alone: the engine has been started and inherits none of this."""
    choice.download()  # a first download checks the config, which does need torch
    # transformers imports torch wherever it finds it, which takes seconds and serves no tokenizer.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores are the engine's
    with suppress(ValueError):  # each stream is a file, and the usual soft limit is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@with_engine_options
def serve(
    choice: ModelChoice,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar="TAILRACE_API_KEY", help="Require this key. May be repeated.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API. May be repeated.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin call the API. May be repeated.")
    ] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="Serve TLS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that open requests get after SIGTERM.")
    ] = 25,
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")] = False,
) -> None:
    """Serve a model over the OpenAI and Anthropic APIs."""
    from tailrace.server.engine.processes.handle import EngineHandle

    keys = [key.strip() for key in api_key or ()]
    if not all(keys):
        raise typer.BadParameter("a key cannot be empty", param_hint="--api-key")
    if ssl_keyfile and not ssl_certfile:
        raise typer.BadParameter("it needs --ssl-certfile", param_hint="--ssl-keyfile")
    configure_logs(json_logs)
    for ending in (signal.SIGTERM, signal.SIGINT):  # uvicorn drains first, then passes these on
        signal.signal(ending, lambda *_: sys.exit(0))
    template = choice.chat_template
    listener = claim_port(host, port)
    config = choice.download()

    with closing(EngineHandle(config)) as engine:
        prepare_process(choice)
        from tailrace.server.api.app import create_app
        from tailrace.server.api.http.lifecycle import Server
        from tailrace.server.service.service import Service

        service = Service(engine, config, served_model_name or [choice.model], template)
        app = create_app(service, keys, allowed_origins or ())
        Server(app, service, loading_progress(), shutdown_timeout, ssl_certfile, ssl_keyfile).run_on(listener)
