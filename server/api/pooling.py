"""/v1/embeddings, as OpenAI has it, and /v1/rerank, as vLLM and Cohere do."""

import secrets
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from ...bridge.messages.pooling import Input
from ...checkpoint.pooling.spec import PoolingTask
from ..errors import ApiError, invalid_value
from ..text.inputs import InputEncoder
from .fields import Body, Json, Nested, Token, TokenCount

MAX_INPUTS = 4096
MAX_TOKENS = 2_000_000  # Over all of a request's inputs.

Vectors = NDArray[np.float32]


class PoolingBody(Body):
    task: ClassVar[PoolingTask]

    model: str | None = None
    truncate_prompt_tokens: TokenCount | None = None
    truncate: bool = False  # Ollama's name for cutting to the context.

    def inputs(self, encoder: InputEncoder) -> list[Input]:
        inputs, tokens = list[Input](), 0
        keep = self.truncate_prompt_tokens
        if keep == -1 or (self.truncate and not keep):
            keep = encoder.context
        for each in self._inputs(encoder, keep):
            inputs.append(each)
            if (tokens := tokens + len(each.tokens)) > MAX_TOKENS:
                message = f"The inputs have more than {MAX_TOKENS} tokens in all."
                raise ApiError(413, message, code="request_too_large")
        return inputs

    def reply(self, model: str, encoder: InputEncoder, vectors: Vectors, tokens: int) -> Json:
        if not np.isfinite(vectors).all():
            raise ApiError(500, "The model gave numbers that are not finite.", code="worker_error")
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        head = {"id": f"{self.task}-{secrets.token_hex(12)}", "model": self.model or model}
        return head | self._results(encoder, vectors) | {"usage": usage}

    @abstractmethod
    def _inputs(self, encoder: InputEncoder, keep: int | None) -> Iterator[Input]: ...

    @abstractmethod
    def _results(self, encoder: InputEncoder, vectors: Vectors) -> Json: ...


def _as_list(given: object) -> object:
    is_one = isinstance(given, list) and given and isinstance(given[0], int)
    return [given] if is_one or isinstance(given, str) else given


class EmbeddingBody(PoolingBody):
    task = "embed"

    input: Annotated[
        list[str | Annotated[list[Token], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(
            _as_list, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
        ),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)

    def _inputs(self, encoder: InputEncoder, keep: int | None) -> Iterator[Input]:
        if (self.dimensions or 0) > encoder.dimensions:
            message = f"This model's embeddings have only {encoder.dimensions} dimensions."
            raise invalid_value("dimensions", message)
        for index, each in enumerate(self.input):
            where = keep, f"input.{index}"
            yield (
                encoder.text(each, *where)
                if isinstance(each, str)
                else encoder.tokens(each, *where)
            )

    def _results(self, encoder: InputEncoder, vectors: Vectors) -> Json:
        vectors = vectors[:, : self.dimensions]
        if encoder.pooling.normalizes:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

        def encoded(vector: Vectors) -> object:
            """One at a time, so that no call holds the GIL for long."""
            if self.encoding_format == "base64":
                return b64encode(vector.tobytes()).decode()
            return msgspec.Raw(msgspec.json.encode(vector.tolist()))

        rows = enumerate(map(encoded, vectors))
        data = [{"object": "embedding", "index": at, "embedding": each} for at, each in rows]
        return {"object": "list", "data": data}


class Document(Nested):
    text: str


class RerankBody(PoolingBody):
    task = "rerank"

    query: str
    documents: list[
        Annotated[
            Document,
            BeforeValidator(
                lambda given: {"text": given} if isinstance(given, str) else given,
                json_schema_input_type=str | Document,
            ),
        ]
    ] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int = Field(default=0, ge=0)  # Zero is all.
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(default=None, ge=1)

    def _inputs(self, encoder: InputEncoder, keep: int | None) -> Iterator[Input]:
        keep = keep or (encoder.context if self.max_tokens_per_doc else None)
        query = encoder.read(self.query, keep, "query")
        for index, document in enumerate(self.documents):
            own = encoder.read(document.text, keep, param := f"documents.{index}")
            yield encoder.pair(query, own[: self.max_tokens_per_doc], keep, param)

    def _results(self, encoder: InputEncoder, vectors: Vectors) -> Json:
        logits = vectors[:, 0].astype(float)
        scores = np.exp(-np.logaddexp(0, -logits)).tolist()

        def result(index: int) -> Json:
            document = {"document": self.documents[index].model_dump()}
            shown = document if self.return_documents else {}
            return {"index": index, "relevance_score": scores[index]} | shown

        best = np.argsort(-logits, kind="stable")[: self.top_n or None]
        return {"results": [*map(result, best.tolist())]}
