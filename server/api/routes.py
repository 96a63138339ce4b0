"""The routes that run the model, for HTTP and for batch files alike."""

from collections import defaultdict
from dataclasses import replace

from tailrace.server.api.protocols.anthropic import MessagesBody
from tailrace.server.api.protocols.body import GenerationBody
from tailrace.server.api.protocols.chat import ChatBody
from tailrace.server.api.protocols.completions import CompletionBody
from tailrace.server.api.protocols.ollama.body import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingBody,
    OllamaGenerateBody,
)
from tailrace.server.api.protocols.ollama.catalogue import TAG
from tailrace.server.api.protocols.pooling import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody
from tailrace.server.api.protocols.reply import Reply, Whole
from tailrace.server.api.protocols.responses.body import ResponsesBody
from tailrace.server.api.protocols.responses.store import ResponseStore
from tailrace.server.service.service import Service
from tailrace.server.text.pooling import abilities
from tailrace.server.text.request import RequestError

QUICK_CHARACTERS = 1024  # tokenized on the event loop, in little more time than the way to a thread takes
ModelBody = GenerationBody | PoolingBody
Stores = defaultdict[int, ResponseStore]  # by tenant
ROUTES: dict[str, type[ModelBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
    "/rerank": RerankBody,
    "/classify": ClassifyBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": OllamaGenerateBody,
    "/api/embed": OllamaEmbedBody,
    "/api/embeddings": OllamaEmbeddingBody,
}


class Routes:
    """Of one loaded model. Stored responses are a key's, whichever model made them."""

    def __init__(self, service: Service, stores: Stores | None = None):
        self._service, self._stores = service, defaultdict(ResponseStore) if stores is None else stores

    async def prepare(self, body: GenerationBody, model: str, tenant: int) -> Reply:
        """Checks the request in full, and does not start it."""
        self._check_ability(body)
        body.attach(self._service.frontend, self._stores[tenant])
        listed = model if model in self._service.names else model.removesuffix(TAG)
        adapter = self._service.adapters.get(listed, 0)
        job = await self._service.prepare(lambda: replace(body.generation(), adapter=adapter), tenant)
        return body.reply(job, model)

    async def answer(self, body: ModelBody, model: str, tenant: int = 0) -> Whole:
        """Cancelling this stops the work."""
        if isinstance(body, PoolingBody):
            return await self._pool(body, model, tenant)
        reply = await self.prepare(body, model, tenant)
        await self._service.finish(reply.job)
        return Whole(reply.whole(), reply.items())

    async def _pool(self, body: PoolingBody, model: str, tenant: int) -> Whole:
        self._check_ability(body)
        pooler = self._service.pooler
        if body.size <= QUICK_CHARACTERS:
            request = body.request(pooler, tenant)
        else:
            request = await self._service.offload(lambda _: body.request(pooler, tenant), tenant)
        vectors = await self._service.pool(request)
        return Whole(body.reply(pooler, request, vectors, model), vectors.size)

    def _check_ability(self, body: ModelBody) -> None:
        frontend = self._service.frontend
        if body.ability not in (able := abilities(frontend.ready)):
            paths = [path for path, kind in ROUTES.items() if kind.ability in able]
            if "generate" in able and frontend.template is None:
                paths = ["/v1/completions", "/api/generate"]
            raise RequestError(f"model: it cannot {body.ability}. It serves {', '.join(paths)}.", "model")
