"""`tailrace serve`. Nothing heavy is imported until the engine's process has been started."""

import ipaddress
import logging
import os
import resource
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.server.api.http.logs import configure_logs
from tailrace.server.cli.model_list import model_list
from tailrace.server.cli.options import NO_MODEL, size, with_engine_options
from tailrace.server.messages import EngineConfig, EngineError
from tailrace.server.service.choice import Listed, ModelChoice
from tailrace.server.service.progress import loading_progress, progress_log

if TYPE_CHECKING:
    from tailrace.server.service.registry import Registry

log = logging.getLogger("tailrace")


def claim_port(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is reported before a long download."""
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()  # until then, another server could bind the same port
    except OSError as error:
        raise EngineError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    return listener


def api_keys(given: list[str] | None, required: bool | None) -> list[str]:
    keys = [key.strip() for key in given or ()]
    if not all(keys):
        raise typer.BadParameter("a key cannot be empty", param_hint="--api-key")
    if keys and required is False:
        raise typer.BadParameter("a key is set, by --api-key or TAILRACE_API_KEY", param_hint="--no-api-key")
    if required and not keys:
        keys.append(f"sk-{secrets.token_hex(24)}")
        advice = "Set TAILRACE_API_KEY to choose one, or pass --no-api-key for none."
        log.warning("Made an API key for this run: %s (%s)", keys[0], advice)
    return keys


def download(choice: ModelChoice) -> EngineConfig:
    if sys.stderr.isatty():
        return choice.download()  # which draws its own bars
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would garble a log
    with progress_log(f"Downloading {choice.model}"):
        return choice.download()


def prepare_process() -> None:
    """For the front end. It comes after the download, whose check of the config does need torch."""
    # transformers imports torch wherever it finds it, which takes seconds and serves no tokenizer.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores are the engine's
    with suppress(ValueError):  # each stream is a file, and the usual soft limit is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def open_registry(listed: list[Listed], memory_budget: int | None) -> Iterator["Registry"]:
    from tailrace.server.engine.processes.handle import EngineHandle, survey

    if len(listed) == 1 and memory_budget is None:
        [(names, config, text_settings)] = listed
        with closing(EngineHandle(config)) as engine:
            prepare_process()
            from tailrace.server.service.registry import SoleRegistry
            from tailrace.server.service.service import Service

            yield SoleRegistry(Service(engine, config, names, text_settings))
    else:
        with ThreadPoolExecutor(1) as thread:
            surveyed = thread.submit(survey, [one.config for one in listed])
            prepare_process()
            from tailrace.server.service.on_demand import OnDemandRegistry
            from tailrace.server.service.shares import place

        yield OnDemandRegistry(*place(listed, surveyed.result(), memory_budget))


@with_engine_options
def serve(
    choice: ModelChoice = NO_MODEL,
    more_models: Annotated[
        list[str] | None, typer.Argument(help="Further models behind the same port.")
    ] = None,
    models: Annotated[list[str] | None, typer.Option(hidden=True)] = None,  # from a config file
    memory_budget: Annotated[
        int | None,
        typer.Option(
            help="What several models may take together. By default, most of what is free.", **size()
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar="TAILRACE_API_KEY", help="Require this key. May be repeated.")
    ] = None,
    require_api_key: Annotated[
        bool | None,
        typer.Option(
            "--require-api-key/--no-api-key", help="Make and print a key if none is given; or want none."
        ),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(help="Answer only for these host names, besides localhost and addresses."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The first model's names in the API.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin call the API. May be repeated.")
    ] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="Serve TLS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that open requests get after SIGTERM.")
    ] = 25,
    json_logs: Annotated[
        bool, typer.Option("--json-logs", callback=configure_logs, help="Log one JSON object a line.")
    ] = False,
) -> None:
    """Serve one model or several over the OpenAI, Anthropic and Ollama APIs."""
    chosen = model_list(choice, more_models or (), models or (), served_model_name or ())
    keys = api_keys(api_key, require_api_key)
    if ssl_keyfile and not ssl_certfile:
        raise typer.BadParameter("it needs --ssl-certfile", param_hint="--ssl-keyfile")
    for ending in (signal.SIGTERM, signal.SIGINT):  # uvicorn drains first, then passes these on
        signal.signal(ending, lambda *_: sys.exit(0))
    text_settings = [one.choice.text_settings() for one in chosen]
    listener = claim_port(host, port)
    on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (keys or on_loopback or require_api_key is False):
        log.warning("Whoever can reach %s can use this server; --api-key would require a key.", host)
    listed = [
        Listed(one.names, download(one.choice), text) for one, text in zip(chosen, text_settings, strict=True)
    ]

    with open_registry(listed, memory_budget) as registry:
        from starlette.types import ASGIApp

        from tailrace.server.api.app import create_app
        from tailrace.server.api.http.hosts import HostCheck
        from tailrace.server.api.http.lifecycle import Server

        display = loading_progress() if len(listed) == 1 else nullcontext(None)  # several log their own
        app: ASGIApp = create_app(registry, keys, allowed_origins or ())
        if allowed_hosts or (on_loopback and not keys):
            app = HostCheck(app, [host, *(allowed_hosts or ())])
        Server(app, registry, display, shutdown_timeout, ssl_certfile, ssl_keyfile).run_on(listener)
