"""OpenAI's /v1/embeddings, the rerank routes of Cohere and Jina, and vLLM's /classify."""

import secrets
import sys
from abc import ABC, abstractmethod
from binascii import b2a_base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from tailrace.server.api.protocols.content import Many, as_inputs
from tailrace.server.messages import PoolRequest
from tailrace.server.text.pooling import Ability, Pooler
from tailrace.server.text.request import Fields, Json, RequestError

SOME = Field(min_length=1, fail_fast=True)


def as_switch(given: Any) -> Any:
    """Cohere says which end to cut."""
    return {"END": True, "NONE": False}.get(given, given) if isinstance(given, str) else given


def as_texts(given: Any) -> Any:
    """A document may be an object that holds its text."""
    if not isinstance(given, list):
        return given
    return [document.get("text") if isinstance(document, dict) else document for document in given]


class PoolingBody(Fields, ABC):
    ability: ClassVar[Ability]
    model: str | None = None
    truncate: Annotated[bool, BeforeValidator(as_switch)] = Field(
        False, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: int | None = Field(None, ge=-1)

    @property
    def cut_at(self) -> int | None:
        if self.truncate_prompt_tokens in (None, -1):
            return sys.maxsize if self.truncate or self.truncate_prompt_tokens else None
        return self.truncate_prompt_tokens

    @property
    @abstractmethod
    def size(self) -> int:
        """Roughly the characters or tokens that `request` goes through."""

    @abstractmethod
    def request(self, pooler: Pooler, tenant: int) -> PoolRequest: ...

    @abstractmethod
    def results(self, pooler: Pooler, vectors: np.ndarray) -> Json: ...

    def reply(self, pooler: Pooler, request: PoolRequest, vectors: np.ndarray, model: str) -> Json:
        usage = {"prompt_tokens": len(request.tokens), "total_tokens": len(request.tokens)}
        head = {"id": f"{self.ability}-{secrets.token_hex(12)}", "object": "list", "model": model}
        return head | self.results(pooler, vectors) | {"usage": usage}


class InputsBody(PoolingBody):
    input: Annotated[
        Annotated[list[str], SOME] | Annotated[list[Many[StrictInt]], SOME],
        Field(union_mode="left_to_right"),
        BeforeValidator(as_inputs, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    prompt_name: str | None = None
    input_type: str | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.input)) + len(self.input)

    def request(self, pooler: Pooler, tenant: int) -> PoolRequest:
        inputs: list = self.input
        if not isinstance(inputs[0], str):
            return pooler.token_lists(inputs, self.cut_at, tenant)
        return pooler.texts(inputs, pooler.prompt(self.prompt_name, self.input_type), self.cut_at, tenant)


class EmbeddingsBody(InputsBody):
    ability = "embed"
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"

    def request(self, pooler: Pooler, tenant: int) -> PoolRequest:
        if (self.dimensions or 0) > (most := pooler.ready.output_size):
            raise RequestError(f"dimensions: this model's embeddings have {most}.", "dimensions")
        return super().request(pooler, tenant)

    def results(self, pooler: Pooler, vectors: np.ndarray) -> Json:
        def entry(index: int, vector: np.ndarray) -> Json:
            packed = self.encoding_format == "base64"
            embedding = b2a_base64(vector.data, newline=False) if packed else vector.tolist()
            return {"object": "embedding", "index": index, "embedding": embedding}

        return {"data": map(entry, range(len(vectors)), pooler.shorten(vectors, self.dimensions))}


class ClassifyBody(InputsBody):
    ability = "classify"
    use_activation: bool = True  # false gives logits

    def results(self, pooler: Pooler, vectors: np.ndarray) -> Json:
        def entry(index: int, scores: np.ndarray) -> Json:
            label = pooler.labels[scores.argmax()]
            return {"index": index, "label": label, "probs": scores.tolist(), "num_classes": len(scores)}

        scores = pooler.probabilities(vectors) if self.use_activation else vectors
        return {"labels": pooler.labels, "data": map(entry, range(len(scores)), scores)}


class RerankBody(PoolingBody):
    ability = "rerank"
    query: str
    documents: Annotated[list[str], SOME, BeforeValidator(as_texts)]
    top_n: int = Field(0, ge=0)  # 0 is all
    max_tokens_per_doc: int | None = Field(None, ge=1)
    return_documents: bool = True
    use_activation: bool = True

    @property
    def size(self) -> int:
        return sum(map(len, self.documents)) + len(self.documents) * (len(self.query) + 1)

    def request(self, pooler: Pooler, tenant: int) -> PoolRequest:
        cut_at = sys.maxsize if self.max_tokens_per_doc and self.cut_at is None else self.cut_at
        return pooler.pairs(self.query, self.documents, cut_at, self.max_tokens_per_doc, tenant)

    def results(self, pooler: Pooler, vectors: np.ndarray) -> Json:
        logits = vectors[:, 0]
        scores = (pooler.relevance(logits) if self.use_activation else logits).tolist()

        def entry(index: int) -> Json:
            result = {"index": index, "relevance_score": scores[index]}
            return result | {"document": {"text": self.documents[index]}} if self.return_documents else result

        # By logit, since a sigmoid rounds the best documents to the same score.
        return {"results": map(entry, np.argsort(-logits, kind="stable").tolist()[: self.top_n or None])}
