"""`tailrace batch`."""

from pathlib import Path
from typing import Annotated

import typer

from tailrace.server.cli.options import with_engine_options
from tailrace.server.cli.serve import download, prepare_process
from tailrace.server.service.choice import ModelChoice
from tailrace.server.service.progress import loading_progress


@with_engine_options
def batch(
    choice: ModelChoice,
    requests: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="OpenAI's batch JSONL.")],
    results: Annotated[Path, typer.Argument(dir_okay=False, help="Written, or continued if it exists.")],
    mix_models: Annotated[
        bool, typer.Option("--mix-models", help="Continue a file that holds another model's answers.")
    ] = False,
) -> None:
    """Run a file of requests. Run it again to resume, and to retry the lines that failed."""
    config = download(choice)
    prepare_process()
    import asyncio

    from rich.console import Console
    from rich.progress import Progress

    from tailrace.server.batch.requests import BatchRunner, read_requests
    from tailrace.server.batch.results import Results, model_digest
    from tailrace.server.service.service import Service
    from tailrace.server.text.request import RequestError

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    async def run() -> None:
        service = Service.launch(choice)
        with loading_progress() as on_progress:
            await service.start(on_progress)
        with Progress(console=console, refresh_per_second=2) as progress:
            task = progress.add_task("Running", total=len(waiting))
            async for result in BatchRunner(service, digest).run(waiting, 2 * choice.config.max_num_seqs):
                saved.add(result)
                progress.advance(task)
                if result.error:
                    console.print(result.error)

    try:
        lines, digest = list(read_requests(requests)), model_digest(config)
        with Results.open(results) as saved:
            if not mix_models:
                saved.check_model(choice.model, digest)
            if waiting := [line for line in lines if line.id not in saved.answered]:
                asyncio.run(run())
    except (RequestError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
    failed = sum(line.id not in saved.answered for line in waiting)
    console.print(
        f"{len(waiting) - failed} succeeded, {failed} failed, {len(lines) - len(waiting)} were done before."
    )
    raise typer.Exit(1 if failed else 0)
