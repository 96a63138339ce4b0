"""One key's stored responses, in bounded memory."""

import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tailrace.server.api.protocols.reply import write_json
from tailrace.server.text import limits
from tailrace.server.text.request import Json, RequestError

ENTRY_BYTES = 400  # what Python's tables take for a response, an item or a message, beside its JSON


class Stored(NamedTuple):
    """All of it is JSON, whose size is known."""

    response: bytes
    output: dict[str, bytes]  # items by id
    messages: tuple[bytes, ...]  # what it answered, without the instructions

    @property
    def own_bytes(self) -> int:
        texts = (self.response, *self.output.values())
        return sum(len(text) + ENTRY_BYTES for text in texts) + sys.getsizeof(self.messages)


class ResponseStore:
    """The least recently used go first. Each holds its whole conversation, so none depends on another.

    A message is kept once, however many responses hold it: memory grows with a conversation, not its square.
    """

    def __init__(self, capacity: int = limits.STORED_BYTES):
        self.size = 0
        self._capacity = capacity
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # an item's id to its response's
        self._messages: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()
        self._lock = threading.RLock()

    def add(self, response: Json, messages: Sequence[bytes]) -> None:
        output = {item["id"]: write_json(item) for item in response["output"]}
        with self._lock:
            stored = Stored(write_json(response), output, tuple(map(self._hold, messages)))
            self._responses[response["id"]] = stored
            self._owners |= dict.fromkeys(output, response["id"])
            self.size += stored.own_bytes
            while self.size > self._capacity:
                self.delete(next(iter(self._responses)))

    def get(self, response_id: str) -> Stored:
        with self._lock:
            if response_id not in self._responses:
                raise not_stored("Response", response_id)
            self._responses.move_to_end(response_id)
            return self._responses[response_id]

    def item(self, item_id: str) -> bytes:
        with self._lock:
            if item_id not in self._owners:
                raise not_stored("Item", item_id)
            return self.get(self._owners[item_id]).output[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            stored = self.get(response_id)
            del self._responses[response_id]
            self.size -= stored.own_bytes
            for item_id in stored.output:
                del self._owners[item_id]
            for message in stored.messages:
                self._uses[message] -= 1
                if not self._uses[message]:
                    del self._uses[message], self._messages[message]
                    self.size -= len(message) + ENTRY_BYTES

    def _hold(self, message: bytes) -> bytes:
        if message not in self._messages:
            self._messages[message] = message
            self.size += len(message) + ENTRY_BYTES
        self._uses[message] += 1
        return self._messages[message]


def not_stored(kind: str, given_id: str) -> RequestError:
    causes = "It was deleted, sent with store: false, or lost to a restart or to newer responses."
    return RequestError(f"{kind} with id {given_id[:200]!r} not found. {causes}", status=404)
