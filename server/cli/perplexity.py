"""`tailrace perplexity`."""

from pathlib import Path
from typing import Annotated

import typer

from tailrace.server.cli.files import read_text
from tailrace.server.cli.options import with_engine_options
from tailrace.server.cli.serve import download, prepare_process
from tailrace.server.service.choice import ModelChoice


@with_engine_options
def perplexity(
    choice: ModelChoice,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Text in UTF-8.")],
    context: Annotated[
        int | None, typer.Option(min=2, help="Tokens in the sliding window. By default, the model's context.")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(min=1, help="Tokens by which it slides. By default, half of it.")
    ] = None,
) -> None:
    """Measure how well a model predicts a text."""
    text = read_text(file)
    download(choice)
    prepare_process()
    from tailrace.server.llm import LLM
    from tailrace.server.text.request import RequestError

    with LLM(choice) as llm:
        try:
            score = llm.score(text, context, stride)
        except RequestError as error:
            raise SystemExit(f"Error: {error}") from error
    print(f"Perplexity {score.perplexity:.4f} over {len(score.logprobs)} tokens")
