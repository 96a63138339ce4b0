"""How much of something each key may hold at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tailrace.server.text.request import RequestError


class Quota:
    def __init__(self, limit: int, unit: str):
        self._limit, self._unit = limit, unit
        self.held: Counter[int] = Counter()  # by tenant

    def check(self, tenant: int, more: int) -> None:
        if self.held[tenant] + more > self._limit:
            message = f"The queue holds at most {self._limit} {self._unit} for one key. Try again later."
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
