"""Text and chats become tokens."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..checkpoint.config import CheckpointError, read_json
from ..checkpoint.files import Checkpoint, read_text
from .errors import ApiError


class Prompts:
    """Its methods are slow for long texts, and release the GIL; call them off the event loop."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.tokenizer()
        self._literal = checkpoint.tokenizer()  # Reads a control token's name as plain text.
        self._literal.encode_special_tokens = True
        added = self.tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: id for id, token in added.items() if token.special}
        names = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self.longest_token = max(map(len, self.tokenizer.get_vocab()))

        settings = read_json(checkpoint.folder / "tokenizer_config.json")
        self._template = _chat_template(checkpoint, settings)
        self._named_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    def text(self, text: str) -> list[int]:
        return self.tokenizer.encode_batch_fast([text])[0].ids

    def chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Only the template can write control tokens: in a message, their names stay text."""
        mark = secrets.token_hex(16)

        def hide(text: str) -> str:
            return self._control.sub(lambda name: f"{mark}{name[0].encode().hex()}{mark}", text)

        def reveal(text: str) -> str:
            parts = text.split(mark)
            parts[1::2] = (bytes.fromhex(name).decode() for name in parts[1::2])
            return "".join(parts)

        rendered = self._render([{key: hide(text) for key, text in m.items()} for m in messages])
        if mark not in rendered:
            return self.tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids
        parts = self._control.split(rendered)
        texts = [reveal(text) for text in parts[::2]]
        first, *rest = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        tokens = first.ids
        for control, encoded in zip(parts[1::2], rest, strict=True):
            tokens += self._controls[control], *encoded.ids
        return tokens

    def _render(self, messages: list[dict[str, str]]) -> str:
        if self._template is None:
            message = "This model has no chat template. Use /v1/completions."
            raise ApiError(400, message, param="messages")
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, **self._named_tokens
            )
        except TemplateError as error:
            message = f"The model's chat template refuses these messages: {error}"
            raise ApiError(400, message, param="messages") from None


def _chat_template(checkpoint: Checkpoint, settings: dict[str, Any]) -> Template | None:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    # What templates written for transformers expect to find.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **style: json.dumps(value, ensure_ascii=False, **style)
    functions = {"raise_exception": refuse, "strftime_now": lambda form: f"{datetime.now():{form}}"}
    path = checkpoint.folder / "chat_template.jinja"
    try:
        source = read_text(path) if path.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return jinja.from_string(source, functions) if source else None
    except (TemplateError, OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"the chat template of {checkpoint.name} is broken ({error}); mend or remove it"
        ) from None
