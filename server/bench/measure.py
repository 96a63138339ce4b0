"""Runs one workload against a target, with a progress bar, and tabulates the figures."""

from functools import partial
from typing import Protocol

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table

from tailrace.server.bench.figures import Advance, Figures, Trace, summarize
from tailrace.server.bench.workloads import Corpus, DrawnWorkload, Workload


class Target(Protocol):
    def run(self, job: DrawnWorkload, advance: Advance) -> list[Trace]: ...


def measure(target: Target, corpus: Corpus, workload: Workload, label: str) -> Figures:
    warm_up, job = corpus.draw(workload.warm_up()), corpus.draw(workload)
    with Progress(console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task(escape(label), total=workload.requests * workload.output_tokens)
        target.run(warm_up, lambda tokens: None)
        return summarize(target.run(job, partial(progress.advance, task)))


def figures_table(rows: dict[str, Figures]) -> Table:
    table = Table("", box=None)
    for title in (
        "tokens/s",
        "first token, ms\np50 / p90 / p99",
        "per token, ms\np50 / p90 / p99",
        "longest\nstall, ms",
    ):
        table.add_column(title, justify="right")
    for label, figures in rows.items():
        table.add_row(
            escape(label),
            f"{figures.tokens_per_second:.1f}",
            " / ".join(f"{value:.0f}" for value in figures.first_token_ms.values()),
            " / ".join(f"{value:.1f}" for value in figures.per_token_ms.values()),
            f"{figures.longest_stall_ms:.0f}",
        )
    return table
