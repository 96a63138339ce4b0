"""The ASGI application: every route, in one place."""

import time
from collections.abc import Awaitable, Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.routing import Route

from tailrace.server.api.http.delivery import EventStream, JsonReply, while_connected
from tailrace.server.api.http.guard import Guard
from tailrace.server.api.http.parsing import read
from tailrace.server.api.protocols.body import GenerationBody
from tailrace.server.api.protocols.errors import error_response
from tailrace.server.api.protocols.tokens import CountTokensBody, DetokenizeBody, TokenizeBody, tokenizer_info
from tailrace.server.api.routes import ROUTES, ModelBody, Routes
from tailrace.server.service.service import Service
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

    def post_json(
        self, path: str, model: type[BaseModel], respond: Callable[[Any, Request], Awaitable[Response]]
    ) -> None:
        async def endpoint(request: Request) -> Response:
            request.scope["route"] = route  # for the log; FastAPI notes only its own kind
            return await respond(await read(request, model), request)

        route = Route(path, endpoint, methods=["POST"])
        self.router.routes.append(route)

    def openapi(self) -> Json:
        bodies = ROUTES | TOKENIZING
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


def create_app(
    service: Service, api_keys: Sequence[str] = (), allowed_origins: Sequence[str] = ()
) -> FastAPI:
    # The documentation pages would load scripts from elsewhere.
    app = App(title="tailrace", version=metadata.version("tailrace"), docs_url=None, redoc_url=None)
    created, routes = int(time.time()), Routes(service)

    def served_name(name: str | None) -> str:
        if name and name not in service.names:
            message = f"model: this server has {service.names[0]!r}, not {name[:200]!r}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return name or service.names[0]

    async def run(body: ModelBody, request: Request) -> Response:
        name, tenant = served_name(body.model), request.scope["tenant"]
        if isinstance(body, GenerationBody) and body.stream:
            return EventStream(service, await routes.prepare(body, name, tenant))
        return JsonReply(await while_connected(request.receive, routes.answer(body, name, tenant)))

    async def tokenize(body: TokenizeBody | DetokenizeBody | CountTokensBody, request: Request) -> Response:
        answer = await service.offload(
            lambda frontend: to_json(body.answer(frontend)), request.scope["tenant"]
        )
        return Response(answer, media_type="application/json")

    for bodies, route in ((ROUTES, run), (TOKENIZING, tokenize)):
        for path, model in bodies.items():
            app.post_json(path, model, route)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        stored = routes.stores[request.scope["tenant"]].get(response_id)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        routes.stores[request.scope["tenant"]].delete(response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await one_model(name) for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        card = {"id": served_name(name), "object": "model", "created": created, "owned_by": "tailrace"}
        return card | {"max_model_len": service.frontend.ready.max_model_len}

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        return tokenizer_info(service.frontend)

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Json:
        service.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def playground(request: Request) -> Response:
        return FileResponse(files[request.scope["route"].path])

    files = {"/": PLAYGROUND / "index.html"} | {f"/{file.name}": file for file in PLAYGROUND.glob("*.*")}
    for path in files:
        app.add_api_route(path, playground, include_in_schema=False)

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
