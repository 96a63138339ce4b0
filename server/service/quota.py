"""How much of something each key may hold at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tailrace.server.messages import PoolRequest
from tailrace.server.text import limits
from tailrace.server.text.frontend import Job
from tailrace.server.text.request import RequestError

TOKEN_BYTES = 40  # a Python int in a tuple
LOGPROB_BYTES = 130
POOLED_BYTES = 8  # a token and its type, or an output in each of the two processes


def job_bytes(job: Job) -> int:
    """Roughly what a job takes before it has generated anything. Any one job fits a key's memory."""
    request = job.outputs[0].request
    size = sum(map(len, job.prompts)) * TOKEN_BYTES
    if request.score_prompt:
        positions = sum(len(output.request.prompt) for output in job.outputs)
        size += positions * ((request.logprobs or 0) + 1) * LOGPROB_BYTES
    size += len(request.prediction) * TOKEN_BYTES + len(request.grammar or "")
    return min(size, limits.OPEN_BYTES // 2)


def pool_bytes(request: PoolRequest, output_size: int) -> int:
    return min(
        (len(request.tokens) + len(request.lengths) * output_size) * POOLED_BYTES, limits.OPEN_BYTES // 2
    )


class Quota:
    def __init__(self, limit: float, unit: str):
        self.limit, self._unit = limit, unit
        self.held: Counter[int] = Counter()  # by tenant

    def check(self, tenant: int, more: int) -> None:
        if self.held[tenant] + more > self.limit:
            message = f"The queue holds at most {self.limit} {self._unit} for one key. Try again later."
            raise RequestError(message, status=429)

    @contextmanager
    def hold(self, tenant: int, amount: int) -> Iterator[Callable[[int], None]]:
        """Yields a function that holds more, until the same end."""
        total = 0

        def take(more: int) -> None:
            nonlocal total
            self.check(tenant, more)
            self.held[tenant] += more
            total += more

        take(amount)
        try:
            yield take
        finally:
            self.held[tenant] -= total
