"""A line in the log now and then, while there is work."""

import asyncio
import logging
import time

from tailrace.server.service.metrics import Metrics

INTERVAL_SECONDS = 10.0
log = logging.getLogger("tailrace")


async def log_throughput(metrics: Metrics) -> None:
    while True:
        since, prompted, generated = time.monotonic(), metrics.prompt_tokens, metrics.output_tokens
        await asyncio.sleep(INTERVAL_SECONDS)
        seconds, stats = time.monotonic() - since, metrics.stats
        facts: dict[str, object] = {
            "prompt_tokens_per_second": round((metrics.prompt_tokens - prompted) / seconds, 1),
            "output_tokens_per_second": round((metrics.output_tokens - generated) / seconds, 1),
            "running": stats.running,
            "waiting": stats.waiting,
        }
        if any(facts.values()):
            line = "Throughput of %s: %s prompt and %s output tokens/s, %d running, %d waiting, cache %.0f%%"
            facts = {"model": metrics.model} | facts
            log.info(line, *facts.values(), 100 * stats.cache_usage, extra={"facts": facts})
