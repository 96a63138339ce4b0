"""The real front end on a loopback port, over an engine that says what a test tells it to."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from multiprocessing import Pipe

import httpx

from tailrace.server.api.app import create_app
from tailrace.server.api.http.lifecycle import Server
from tailrace.server.messages import Abort, Delta, EngineConfig, EngineError, Logprobs, Ready, Stats, Update
from tailrace.server.service.registry import Registry, SoleModel, SoleRegistry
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


class ScriptedModel(SoleModel):
    """Loads on its first lease, once a test lets its engine get warm."""

    state = "unloaded"

    def __init__(self, folder, name, task="generate"):
        self.engine = ScriptedEngine()
        super().__init__(Service(self.engine, EngineConfig(str(folder)), [name]))
        self.task, self.max_model_len, self.keep_alives = task, CONTEXT, []
        self._loading = None

    @asynccontextmanager
    async def lease(self, keep_alive=None):
        self.keep_alives.append(keep_alive)
        if not self._loading:
            self.state, self._loading = "loading", asyncio.create_task(self.service.start())
        await asyncio.shield(self._loading)
        self.state = "ready"
        yield self.service


class ScriptedRegistry(Registry):
    closed = None

    async def start(self, on_progress=None):
        return "scripted"

    def check_health(self):
        pass

    def close(self, reason):
        for model in self.models:
            model.service.close(reason)

    def stop_engines(self):
        for model in self.models:
            model.engine.close()


@contextmanager
def serving(registry, drain_seconds=0, **app_options):
    """Yields an HTTP client that has the first key, and also `.registry` and `.server`."""
    server = Server(create_app(registry, KEYS, **app_options), registry, nullcontext(), drain_seconds)
    listener = socket.create_server(("127.0.0.1", 0))

    def run():
        with suppress(EngineError):
            server.run_on(listener)

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    with httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEYS[0]}"}, timeout=30) as client:
        client.registry, client.server = registry, server
        try:
            yield client
        finally:
            server.should_exit = True
            registry.stop_engines()
            thread.join()


@contextmanager
def scripted_server(folder, warm=True, **options):
    """With one model. The client also has its `.engine` and `.service`."""
    engine = ScriptedEngine()
    service = Service(engine, EngineConfig(str(folder)), [MODEL, "alias"])
    with serving(SoleRegistry(service), **options) as client:
        client.engine, client.service = engine, service
        if warm:
            engine.warm.set()
            eventually(lambda: client.get("/health").is_success)
        yield client
