"""How a route writes its reply, whole or as events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict

import msgspec

from ...bridge.messages.attempts import Logprob
from ..errors import ApiError
from ..generation import Usage
from ..text.vocabulary import Vocabulary
from .choice import Delta
from .fields import GenerationBody, Json


class Writer(ABC):
    """Turns deltas into a route's events or, if the client does not stream, one whole reply."""

    terminator = b"data: [DONE]\n\n"
    keep_alive = b": keep-alive\n\n"

    def __init__(self, body: GenerationBody, prefix: str, kind: str) -> None:
        self.stream = body.stream
        self._stream_usage = body.stream_options.include_usage
        self._kept: defaultdict[int, list[Json]] = defaultdict(list)  # By choice, for `whole`.
        self._envelope: Json = {
            "id": f"{prefix}{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    def opening(self, usage: Usage) -> list[Json]:
        return []

    @abstractmethod
    def add(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def whole(self, usage: Usage) -> Json: ...

    def closing(self, usage: Usage) -> list[Json]:
        return [self._with_usage([], usage)] if self._stream_usage else []

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body]

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)

    def _chunk(self, choice: Json) -> Json:
        return self._envelope | {"choices": [choice]}

    def _stream_or_keep(self, choice: Json) -> list[Json]:
        if self.stream:
            return [self._chunk(choice)]
        self._kept[choice["index"]].append(choice)
        return []

    def _with_usage(self, choices: list[Json], usage: Usage) -> Json:
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
        return self._envelope | {"choices": choices, "usage": counts, "timings": usage.timings}


class PromptLogprobs:
    """vLLM's `prompt_logprobs` of each prompt: for each of its tokens, itself and the likeliest."""

    def __init__(self, body: GenerationBody, vocabulary: Vocabulary) -> None:
        self._count, self._samples = body.prompt_logprobs, body.n
        self._name = body.token_name(vocabulary)
        # Nothing foretells the first token.
        self._kept: defaultdict[int, list[msgspec.Raw | None]] = defaultdict(lambda: [None])

    def add(self, delta: Delta) -> None:
        if delta.choice % self._samples == 0:
            self._kept[delta.choice] += map(self._encoded, delta.prompt_logprobs)

    def fields(self, choice: int) -> Json:
        first = choice - choice % self._samples
        return {} if self._count is None else {"prompt_logprobs": self._kept[first]}

    def _encoded(self, own: Logprob) -> msgspec.Raw:
        top = [(*pair, rank) for rank, pair in enumerate(own.top[: self._count], 1)]
        entries = {
            token: {"logprob": logprob, "rank": rank, "decoded_token": self._name(token)}
            for token, logprob, rank in [(own.token, own.logprob, own.rank), *top]
        }
        return msgspec.Raw(msgspec.json.encode(entries))
