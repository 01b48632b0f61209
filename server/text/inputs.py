"""Tokenizes the inputs of a pooled model, as sentence-transformers does."""

from ...bridge.messages.pooling import Input
from ...checkpoint.files import Checkpoint
from ..errors import ApiError, invalid_value
from .encoding import encode

_TOKEN_CHARACTERS = 100  # No more are read for each token of the context.


class InputEncoder:
    """Its methods are slow for long texts; call them off the event loop.

    With `keep`, an input is cut to so many tokens, and to the context.
    """

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        config, self._tokenizer = checkpoint.config, checkpoint.tokenizer()
        assert config.pooling
        self.pooling, self.context, self._vocab_size = config.pooling, context, config.vocab_size
        layers = config.pooling.layers
        self.dimensions = layers[-1].outputs if layers else config.hidden_size
        end = checkpoint.named_tokens().get("eos_token", "") if config.pooling.ends_texts else ""
        self._end = self._tokenizer.encode(end, add_special_tokens=False).ids
        # The special tokens around one text, and around and between two.
        self._frames = self._frame(is_pair=False), self._frame(is_pair=True)

    def read(self, text: str, keep: int | None, param: str) -> list[int]:
        """With no special tokens."""
        if len(text) > (most := _TOKEN_CHARACTERS * self.context) and not keep:
            raise self._too_long(param, f"{len(text)} characters")
        text = text[:most].lower() if self.pooling.lowercases else text[:most]
        return encode(self._tokenizer, text)[0]

    def tokens(self, tokens: list[int], keep: int | None, param: str) -> Input:
        """They must have the model's special tokens, which shows that they are its own."""
        (before, after), _ = self._frames[0]
        own = tokens[len(before) : len(tokens) - len(after)]
        if before + own + after != tokens:
            raise invalid_value(
                param,
                f"{param} lacks this model's special tokens, so its ids may be another model's. "
                "Send text. In LangChain, set check_embedding_ctx_length to false.",
            )
        return self._framed(own, keep, param)

    def text(self, text: str, keep: int | None, param: str) -> Input:
        return self._framed(self.read(self.pooling.prompt + text, keep, param), keep, param)

    def pair(self, query: list[int], document: list[int], keep: int | None, param: str) -> Input:
        """Of the two, the longer is cut first."""
        (before, between, after), has_types = self._frames[1]
        if (room := self._room(keep, before + between + after)) is not None:
            query = query[: max(room // 2, room - len(document))]
            document = document[: room - len(query)]
        first = before + query + between
        return self._checked(Input(first + document + after, len(first) * has_types), param)

    def _framed(self, own: list[int], keep: int | None, param: str) -> Input:
        (before, after), _ = self._frames[0]
        return self._checked(Input(before + own[: self._room(keep, before + after)] + after), param)

    def _frame(self, is_pair: bool) -> tuple[list[list[int]], bool]:
        """Also whether the second text has a token type of its own."""
        encoded = self._tokenizer.encode("a", "a" if is_pair else None)
        frame, at = [list[int]() for _ in range(2 + is_pair)], 0
        for token, text in zip(encoded.ids, encoded.sequence_ids, strict=True):
            if text is None:
                frame[at].append(token)
            else:
                at = text + 1
        frame[-1] = frame[-1] or self._end
        return frame, any(encoded.type_ids)

    def _room(self, keep: int | None, specials: list[int]) -> int | None:
        """None is no limit."""
        return max(0, min(keep, self.context) - len(specials)) if keep else None

    def _checked(self, given: Input, param: str) -> Input:
        if not given.tokens:
            raise invalid_value(param, f"{param} is empty.")
        if (highest := max(given.tokens)) >= self._vocab_size:
            last = self._vocab_size - 1
            raise invalid_value(param, f"{param} has token {highest}; the model's last is {last}.")
        if len(given.tokens) > self.context:
            raise self._too_long(param, f"{len(given.tokens)} tokens")
        return given

    def _too_long(self, param: str, length: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self.context} tokens, but {param} has "
            f"{length}. Shorten it, or set truncate to true."
        )
        return ApiError(400, message, code="context_length_exceeded", param=param)
