"""Tokenizes prompts, and applies the chat template."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from ...checkpoint.files import Checkpoint
from ..errors import ApiError, invalid_value
from .answer import AnswerFormat
from .encoding import encode
from .template import load_templates
from .tools.formats import ThinkingFormat
from .vocabulary import Vocabulary

Json = dict[str, Any]


class PromptEncoder:
    """Its methods are slow for long texts; call them off the event loop."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        template_file: str | None = None,
        format_name: str | None = None,
    ) -> None:
        self._templates = load_templates(checkpoint, template_file, format_name)
        self._tokenizer, self._prefix = vocabulary.tokenizer, checkpoint.chat_prefix()
        self._literal = checkpoint.tokenizer()  # Reads a special token's name as plain text.
        self._literal.encode_special_tokens = True
        self._special_ids = vocabulary.special_tokens
        names = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._mark = secrets.token_hex(8)
        self._escaped = re.compile(f"{self._mark}x([0-9]+)x")

    def text(
        self, text: str, *, with_specials: bool = True, with_offsets: bool = False
    ) -> tuple[list[int], list[int]]:
        """Its tokens, and if asked, where each begins."""
        return encode(self._tokenizer, text, with_specials, with_offsets)

    def chat(
        self,
        messages: list[Json],
        tools: list[Json],
        options: Json,
        check_length: Callable[[int], None] = lambda _: None,
    ) -> tuple[list[int], AnswerFormat]:
        """Only the template can write special tokens: in a request, their names stay text."""
        template = self._templates.get("tool_use" if tools else "", self._templates.get("default"))
        if not template:
            message = "This model has no chat template. Use /v1/completions, or --chat-template."
            raise ApiError(400, message, code="unsupported_parameter", param="messages")
        check_length(_characters([messages, tools, options]))
        messages, tools, options = self._escape([messages, tools, options])
        continues, end = bool(options.get("continue_final_message")), f"{self._mark}end"
        if continues:  # The blank shows whether the template trims a message.
            messages[-1]["content"] += f"{end} "
            options["add_generation_prompt"] = False
        rendered = template.render(messages, tools, options)

        begun = ""
        if continues:
            rendered, found, rest = rendered.rpartition(end)
            if not found:
                message = (
                    "The chat template leaves out the last message, so it cannot be continued."
                )
                raise invalid_value("continue_final_message", message)
            rendered = rendered if rest.startswith(" ") else rendered.rstrip()
            begun = messages[-1]["content"].rpartition(end)[0].strip()
        thinking, is_thinking = _thinking_state(template.thinking, rendered, begun)
        answer_format = AnswerFormat(thinking, is_thinking, template.calls, continues=continues)
        tokens, prefix = self._encode(rendered), self._prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens, answer_format

    def _escape(self, value: Any) -> Any:
        """Replace the special tokens in a client's strings by marks that it cannot guess."""
        if isinstance(value, str):
            return self._special.sub(lambda m: f"{self._mark}x{self._special_ids[m[0]]}x", value)
        if isinstance(value, list):
            return [self._escape(each) for each in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        return value

    def _unescape(self, text: str) -> str:
        return self._escaped.sub(lambda m: self._tokenizer.id_to_token(int(m[1])) or "", text)

    def _encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self.text(rendered, with_specials=False)[0]
        parts = self._special.split(rendered)
        texts = [self._unescape(text) for text in parts[::2]]
        tokens, *rest = (encode(self._literal, text)[0] for text in texts)
        for special, ids in zip(parts[1::2], rest, strict=True):
            tokens += self._special_ids[special], *ids
        return tokens


def _thinking_state(
    markers: ThinkingFormat | None, prompt: str, begun: str
) -> tuple[ThinkingFormat | None, bool]:
    """The markers if the answer may hold reasoning, and whether it begins within that.

    `begun` is the part of the answer that the client wrote.
    """
    if not markers:
        return None, False
    opening, closing = markers.opening, markers.closing
    if begun:
        is_thinking = begun.rfind(opening) > begun.rfind(closing)
        return markers if is_thinking else None, is_thinking
    if prompt.rstrip().endswith(closing):  # The template has turned thinking off.
        return None, False
    return markers, prompt.rstrip().endswith(opening)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
