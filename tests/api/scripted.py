"""The real front end on a loopback port, over an engine that says what a test tells it to."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import Pipe

import httpx

from tailrace.server.api.app import create_app
from tailrace.server.api.http.lifecycle import Server
from tailrace.server.messages import Abort, Delta, EngineConfig, EngineError, Logprobs, Ready, Stats, Update
from tailrace.server.service.registry import SoleRegistry
from tailrace.server.service.service import Service
from tests.text.driving import CONTEXT
from tests.text.vocabularies import tiny_tokenizer

MODEL = "tiny"
KEYS = ("first-secret", "second-secret")
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 500},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 500},
}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def sse(response):
    """The data of each event, checking the framing on the way."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.text.split("\n\n")
    assert rest == ""
    payloads = [frame.rpartition("\n")[2].removeprefix("data: ") for frame in frames]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def scores(token):
    return Logprobs(-0.5, ((token, -0.5), (40, -float("inf"))))


class ScriptedEngine:
    def __init__(self):
        self.warm = threading.Event()
        self._reader, self._writer = Pipe(duplex=False)
        self._thread = ThreadPoolExecutor(1)
        self.say(" red fox")

    def say(self, text, ending="stop", cached=0):
        """Every request gets `text`, a token a step. With no ending, it then hangs."""
        self.tokens, self.ending, self.cached = tiny_tokenizer().encode(text), ending, cached
        self.requests, self.aborted = [], []

    def update(self, *deltas):
        self._thread.submit(self._writer.send, Update(list(deltas), Stats(running=3, cache_usage=0.25)))

    def die(self):
        self._thread.submit(self._writer.close)

    def _answer(self, request):
        tokens = self.tokens[: request.max_tokens]
        ending = "length" if len(tokens) < len(self.tokens) else self.ending
        steps = [(token,) for token in tokens] or [()] * bool(ending)
        for number, step in enumerate(steps):
            delta = Delta(request.id, step, ending if number == len(steps) - 1 else None, error="Scripted.")
            if request.logprobs is not None:
                delta = delta._replace(logprobs=tuple(map(scores, step)))
            if number == 0:
                prompt = tuple(map(scores, request.prompt[1:])) if request.score_prompt else ()
                delta = delta._replace(prompt_logprobs=prompt, cached_tokens=self.cached)
            self.update(delta)

    def send(self, message):
        if isinstance(message, Abort):
            self.aborted += message.ids
        else:
            for request in message:
                self._answer(request)
            self.requests += message

    def wait_ready(self, on_progress):
        self.warm.wait()
        return Ready(
            CONTEXT, tiny_tokenizer().size + 7, page_size=16, cache_pages=256, description="scripted"
        )

    def fileno(self):
        return self._reader.fileno()

    def receive(self):
        try:
            return self._reader.recv()
        except EOFError:
            raise EngineError("The engine has died.") from None

    def close(self):
        self.warm.set()


@contextmanager
def scripted_server(folder, warm=True, drain_seconds=0, **app_options):
    """Yields an HTTP client that has the first key, and also `.engine`, `.service` and `.server`."""
    engine = ScriptedEngine()
    service = Service(engine, EngineConfig(str(folder)), [MODEL, "alias"])
    registry = SoleRegistry(service)
    server = Server(create_app(registry, KEYS, **app_options), registry, nullcontext(), drain_seconds)
    listener = socket.create_server(("127.0.0.1", 0))

    def run():
        with suppress(EngineError):
            server.run_on(listener)

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEYS[0]}"}, timeout=30) as client:
        client.engine, client.service, client.server = engine, service, server
        if warm:
            engine.warm.set()
            eventually(lambda: client.get("/health").is_success)
        try:
            yield client
        finally:
            server.should_exit = True
            engine.close()
            thread.join()
