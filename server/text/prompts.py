"""Text and chats become tokens."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from ...checkpoint.files import Checkpoint
from ..errors import ApiError
from .answer import Form
from .template import load_templates
from .tools import DEFAULT, Json, spelled_out, with_short_ids
from .vocabulary import Vocabulary


class Prompts:
    """Its methods are slow for long texts, and release the GIL; call them off the event loop."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary: Vocabulary, template_file: str | None = None
    ) -> None:
        self._templates = load_templates(checkpoint, template_file)
        self._tokenizer = vocabulary.tokenizer
        self._literal = checkpoint.tokenizer()  # Reads a control token's name as plain text.
        self._literal.encode_special_tokens = True
        self._controls = vocabulary.controls
        names = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._mark = secrets.token_hex(16)
        self._hidden = re.compile(f"{self._mark}x((?:[0-9a-f]{{2}})+)x")

    def text(
        self, text: str, *, with_specials: bool = True, with_offsets: bool = False
    ) -> tuple[list[int], list[int]]:
        """Its tokens, and if asked, where each begins."""
        tokenizer = self._tokenizer
        encode = tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast
        (encoded,) = encode([text], add_special_tokens=with_specials)
        return encoded.ids, [start for start, _ in encoded.offsets] if with_offsets else []

    def chat(
        self,
        messages: list[Json],
        tools: list[Json],
        options: Json,
        check_length: Callable[[int], None] = lambda _: None,
    ) -> tuple[list[int], Form]:
        """Only the template can write control tokens: in a request, their names stay text."""
        template = self._templates.get("tool_use" if tools else "", self._templates.get("default"))
        if not template:
            message = "This model has no chat template. Use /v1/completions, or --chat-template."
            raise ApiError(400, message, code="unsupported_parameter", param="messages")
        messages, tools, options = self._hide([messages, tools, options])
        if template.calls:
            rendered = template.render(with_short_ids(messages), tools, options)
        else:
            rendered = template.render(spelled_out(messages, tools), [], options)
        check_length(len(self._hidden.sub("-", rendered)))

        thinking, ending = template.thinking, rendered.rstrip()
        if thinking and ending.endswith(thinking[1]):  # The template has done its thinking for it.
            thinking = None
        form = Form(
            thinking, bool(thinking and ending.endswith(thinking[0])), template.calls or DEFAULT
        )
        return self._encode(rendered), form

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda name: f"{self._mark}x{name[0].encode().hex()}x", value)
        if isinstance(value, list):
            return [self._hide(each) for each in value]
        if isinstance(value, dict):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        return value

    def _reveal(self, text: str) -> str:
        return self._hidden.sub(lambda name: bytes.fromhex(name[1]).decode(), text)

    def _encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self.text(rendered, with_specials=False)[0]
        parts = self._control.split(rendered)
        texts = [self._reveal(text) for text in parts[::2]]
        first, *rest = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        tokens = first.ids
        for control, encoded in zip(parts[1::2], rest, strict=True):
            tokens += self._controls[control], *encoded.ids
        return tokens
