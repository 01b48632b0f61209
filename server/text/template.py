"""A model's chat template, whose source also shows its tool and reasoning formats."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...checkpoint.config import CheckpointError, read_text
from ...checkpoint.files import Checkpoint
from ...checkpoint.tokens import USED_TEMPLATES, templates_by_name
from ..errors import invalid_value
from .adapter import Adapter
from .tools.formats import call_format_of, thinking_format_of

# transformers marks the assistant's text with these, for training.
_TRAINING_TAG = re.compile(r"(\{%-?\s*)(?:end)?generation(\s*-?%\})")
_DEFAULT_OPTIONS = {"add_generation_prompt": True, "documents": None}


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: dict[str, str], format_name: str | None = None
    ) -> None:
        self.calls = call_format_of(source, format_name)
        self.thinking = thinking_format_of(source, self.calls)
        self._named_tokens = named_tokens

        # What templates written for transformers expect to find.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        functions = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: f"{datetime.now():{form}}",
        }
        self._template = jinja.from_string(_TRAINING_TAG.sub(r"\1set _ = 0\2", source), functions)
        self.render = Adapter(self._render_as_given, self.calls).render

    def _render_as_given(
        self, messages: list[Any], tools: list[Any], options: dict[str, Any]
    ) -> str:
        ours = self._named_tokens | {"messages": messages, "tools": tools or None}
        try:
            return self._template.render(_DEFAULT_OPTIONS | options | ours)
        except Exception as error:  # A template is a program, and these are its inputs.
            message = f"The model's chat template refuses these messages: {str(error)[:300]}"
            raise invalid_value("messages", message) from None


def load_templates(
    checkpoint: Checkpoint, file: str | None, format_name: str | None
) -> dict[str, ChatTemplate]:
    """By name: `default`, and `tool_use` where a model has a second one for that."""
    tokens = checkpoint.named_tokens()
    try:
        sources = _given(Path(file).expanduser()) if file else checkpoint.chat_templates()
        used = (name for name in USED_TEMPLATES if name in sources)
        return {name: ChatTemplate(sources[name], tokens, format_name) for name in used}
    except (TemplateError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(
            f"the chat template {file or f'of {checkpoint.name}'} is not usable ({error}); "
            "give --chat-template a Jinja file"
        ) from None


def _given(path: Path) -> dict[str, str]:
    is_json = path.suffix.lower() == ".json"
    source = json.loads(path.read_bytes()).get("chat_template") if is_json else read_text(path)
    if "messages" not in str(source):
        raise ValueError("it never reads `messages`")
    # Blank lines that an editor left would end every prompt.
    return templates_by_name(source.rstrip() if isinstance(source, str) else source)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)
