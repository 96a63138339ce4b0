"""The ASGI application: every route, in one place."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from tailrace.server.api.http.delivery import JsonReply, Prepared, StreamReply, while_connected
from tailrace.server.api.http.guard import Guard
from tailrace.server.api.http.parsing import read
from tailrace.server.api.protocols.body import GenerationBody
from tailrace.server.api.protocols.errors import error_response
from tailrace.server.api.protocols.ollama import catalogue
from tailrace.server.api.protocols.ollama.body import OllamaFields
from tailrace.server.api.protocols.reply import Whole
from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.api.protocols.tokens import CountTokensBody, DetokenizeBody, TokenizeBody, tokenizer_info
from tailrace.server.api.routes import ROUTES, ModelBody, Routes, Stores
from tailrace.server.service.registry import Registry, ServedModel
from tailrace.server.text.request import Json, RequestError

PLAYGROUND = Path(__file__).with_name("playground")
SCHEMAS = "#/components/schemas/{model}"
TOKENIZING: dict[str, type[BaseModel]] = {
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


class App(FastAPI):
    """Bodies are read by `parsing.read`, off the event loop, so their routes are declared by hand.

    They are Starlette's plain routes, which spare a short request FastAPI's search for dependencies.
    """

    def __init__(self) -> None:
        # The documentation pages would load scripts from elsewhere.
        super().__init__(
            title="tailrace", version=metadata.version("tailrace"), docs_url=None, redoc_url=None
        )
        self.bodies: dict[str, type[BaseModel]] = {}

    def post_json(
        self, path: str, model: type[BaseModel], respond: Callable[[Any, Request], Awaitable[ASGIApp]]
    ) -> None:
        async def endpoint(request: Request) -> ASGIApp:
            request.scope["route"] = route  # for the log; FastAPI notes only its own kind
            return await respond(await read(request, model), request)

        route = Route(path, endpoint, methods=["POST"])
        self.router.routes.append(route)
        self.bodies[path] = model

    def openapi(self) -> Json:
        bodies = self.bodies
        references, schemas = models_json_schema(
            [(model, "validation") for model in bodies.values()], ref_template=SCHEMAS
        )
        document = super().openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, model in bodies.items():
            content = {"application/json": {"schema": references[model, "validation"]}}
            body, replies = {"required": True, "content": content}, {"200": {"description": "The reply."}}
            document["paths"][path] = {"post": {"requestBody": body, "responses": replies}}
        return document


def find(registry: Registry, name: str | None) -> tuple[ServedModel, str]:
    """The model, and its name as listed. Ollama's clients add a tag, on OpenAI's routes too."""
    if name and not any(name in model.names for model in registry.models):
        name = name.removesuffix(catalogue.TAG)
    model = registry.find(name)
    if model.task is None:
        registry.check_health()  # which says that the server is starting
    return model, name or model.names[0]


def add_running_routes(app: App, registry: Registry) -> None:
    """Each holds its model loaded for as long as it needs it."""
    stores: Stores = defaultdict(ResponseStore)

    async def run(body: ModelBody, request: Request) -> ASGIApp:
        (model, name), tenant = find(registry, body.model), request.scope["tenant"]
        keep_alive, empty = (
            (body.keep_alive, body.empty_reply(name)) if isinstance(body, OllamaFields) else (None, None)
        )

        @asynccontextmanager
        async def prepared(body: GenerationBody) -> AsyncIterator[Prepared]:
            async with model.lease(keep_alive) as service:
                yield service, await Routes(service, stores).prepare(body, name, tenant)

        async def answer() -> Whole:
            async with model.lease(keep_alive) as service:
                return Whole(empty, 0) if empty else await Routes(service, stores).answer(body, name, tenant)

        if empty and keep_alive == 0 and model.state != "ready":  # not loaded only to be unloaded
            return JSONResponse(empty)
        if isinstance(body, GenerationBody) and body.stream and not empty:
            return StreamReply(body.framing, name, prepared(body))
        return JsonReply(await while_connected(request.receive, answer()))

    async def tokenize(body: TokenizeBody | DetokenizeBody | CountTokensBody, request: Request) -> Response:
        name = body.model if len(registry.models) > 1 else None  # a sole model counts under any name
        async with find(registry, name)[0].lease() as service:
            answer = await service.offload(
                lambda frontend: to_json(body.answer(frontend)), request.scope["tenant"]
            )
        return Response(answer, media_type="application/json")

    for bodies, respond in ((ROUTES, run), (TOKENIZING, tokenize)):
        for path, body in bodies.items():
            app.post_json(path, body, respond)

    @app.get("/tokenizer_info")
    async def describe_tokenizer(request: Request, model: str | None = None) -> Json:
        served, _ = find(registry, model)
        # Any web page may send a GET to any address.
        if served.state != "ready" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise RequestError("A page of another origin cannot load a model with this route.", status=403)
        async with served.lease() as service:
            return tokenizer_info(service.frontend)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        stored = stores[request.scope["tenant"]].get(response_id)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        stores[request.scope["tenant"]].delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}


def add_describing_routes(app: App, registry: Registry) -> None:
    """None of them loads a model."""
    created, entries = int(time.time()), {model: catalogue.Description(model) for model in registry.models}
    names = [(model, name) for model in registry.models for name in model.names]

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await one_model(name) for _, name in names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        model, name = find(registry, name)
        card = {"id": name, "object": "model", "created": created, "owned_by": "tailrace"}
        return card | {"max_model_len": model.max_model_len, "task": model.task, "state": model.state}

    @app.get("/api/tags")
    async def tags() -> Json:
        return {"models": [await entries[model].listing(name) for model, name in names]}

    @app.get("/api/ps")
    async def processes() -> Json:
        return {"models": [await entries[model].process() for model in entries if model.state == "ready"]}

    async def show(body: catalogue.ShowBody, request: Request) -> Response:
        model, name = find(registry, body.model or body.name)
        return JSONResponse(await entries[model].show(name))

    app.post_json("/api/show", catalogue.ShowBody, show)

    @app.get("/api/version")
    async def ollama_version() -> Json:
        return {"version": catalogue.VERSION}

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Json:
        registry.check_health()
        return {"status": "ok", "models": {name: model.state for model, name in names}}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def create_app(
    registry: Registry, api_keys: Sequence[str] = (), allowed_origins: Sequence[str] = ()
) -> FastAPI:
    app = App()
    add_running_routes(app, registry)
    add_describing_routes(app, registry)

    async def playground(request: Request) -> Response:
        return FileResponse(files[request.scope["route"].path])

    files = {"/": PLAYGROUND / "index.html"} | {f"/{file.name}": file for file in PLAYGROUND.glob("*.*")}
    for path in files:
        app.add_api_route(path, playground, methods=["GET", "HEAD"], include_in_schema=False)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        response = error_response(RequestError(error.detail, status=error.status_code), request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    app.add_middleware(Guard, api_keys=api_keys, public={"/health", "/metrics", *files})
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app
