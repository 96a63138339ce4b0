"""`tailrace batch`."""

from pathlib import Path
from typing import Annotated

import typer

from tailrace.server.cli.options import ModelChoice, loading_progress, with_engine_options
from tailrace.server.cli.serve import prepare_process


@with_engine_options
def batch(
    choice: ModelChoice,
    requests: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="OpenAI's batch JSONL.")],
    results: Annotated[Path, typer.Argument(dir_okay=False, help="Written, or continued if it exists.")],
) -> None:
    """Run a file of requests. Run it again to resume."""
    prepare_process(choice)
    import asyncio

    from pydantic_core import to_json
    from rich.console import Console
    from rich.progress import Progress

    from tailrace.server.batch import read_requests, recover_results, run_requests
    from tailrace.server.service.service import Service
    from tailrace.server.text.request import RequestError

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    async def run() -> int:
        service = Service.launch(choice)
        with loading_progress() as on_progress:
            await service.start(on_progress)
        failures = 0
        with results.open("ab") as file, Progress(console=console, refresh_per_second=2) as progress:
            task = progress.add_task("Running", total=len(waiting))
            async for result in run_requests(service, waiting, 2 * choice.config.max_num_seqs):
                file.write(to_json(result) + b"\n")
                file.flush()
                progress.advance(task)
                if result["error"]:
                    failures += 1
                    console.print(result["error"]["message"])
        return failures

    try:
        lines, done = list(read_requests(requests)), recover_results(results)
        waiting = [line for line in lines if line.id not in done]
        failed = asyncio.run(run()) if waiting else 0
    except (RequestError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
    console.print(
        f"{len(waiting) - failed} succeeded, {failed} failed, {len(lines) - len(waiting)} were done before."
    )
    raise typer.Exit(1 if failed else 0)
