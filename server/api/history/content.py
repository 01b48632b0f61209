"""A message's content, in any client's spelling: its text, its reasoning, and what is left out."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator

from ..fields import Json, Nested

# For each type of part, the field that has its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = (
    *("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text"),
    *("reasoning.text", "reasoning.summary", "reasoning.encrypted"),
)
_MEDIA_PARTS = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio"),
    *("video", "video_url", "file", "input_file", "document", "media"),
)
_PAYLOADS = {*_MEDIA_PARTS, "data", "source", "file_data", "file_id"}  # A media part has one.
# Any other type is the client's own text, which stays out of headers and logs.
_NAMED_TYPES = *_MEDIA_PARTS, "item_reference", "compaction", "web_search_call", "base64"
# A file's bytes, wherever a tool puts them. A number or a digest is shorter, or has no capitals.
_BASE64 = re.compile(r"(data:[^,]{1,200},)?(?=[^A-Z]*[A-Z])[\w+/=-]{2048,}", re.ASCII)


@dataclass(frozen=True)
class Content:
    text: str = ""
    reasoning: str = ""
    omitted: tuple[str, ...] = ()  # The types of what could not be read.

    @classmethod
    def omitting(cls, kind: str) -> Self:
        """A note for the model, in place of what it cannot read."""
        kind = kind if kind in _NAMED_TYPES else "unknown"
        return cls(f"[Content of type {kind} is left out here: it cannot be read.]", "", (kind,))

    @classmethod
    def joining(cls, parts: list["Content"], separator: str) -> Self:
        return cls(
            separator.join(part.text for part in parts if part.text or not part.reasoning),
            "\n".join(part.reasoning for part in parts if part.reasoning),
            tuple(kind for part in parts for kind in part.omitted),
        )


def read_content(given: object) -> Content:
    """A string, a part, or a list of those. Raises ValueError for anything else."""
    parts = given if isinstance(given, list) else [given]
    return Content.joining([read for part in parts if (read := _read_part(part))], "\n")


def read_result(given: object) -> Content:
    """A tool's result may also be any JSON, which the model reads as text."""
    if isinstance(given, str | Content) or (isinstance(given, list) and all(map(_is_part, given))):
        return read_content(given)
    omitted: list[str] = []

    def note(kind: str) -> str:
        content = Content.omitting(kind)
        omitted.extend(content.omitted)
        return content.text

    def without_media(value: Any) -> Any:
        if _is_media(value):
            return note(value["type"])
        if isinstance(value, str) and _BASE64.fullmatch(value):
            return note("base64")
        if isinstance(value, dict):
            return {key: without_media(each) for key, each in value.items()}
        return [without_media(each) for each in value] if isinstance(value, list) else value

    text = json.dumps(without_media(given), ensure_ascii=False)
    return Content(text, omitted=tuple(omitted))


def _read_part(part: object) -> Content | None:
    if isinstance(part, str | Content):
        return Content(part) if isinstance(part, str) else part
    if not (isinstance(part, dict) and isinstance(kind := part.get("type", "text"), str)):
        raise ValueError("give a string, or a list of parts that each have a type")
    if kind in _REASONING_PARTS:
        thought = next(
            filter(None, map(part.get, ("thinking", "text", "reasoning", "summary"))), ""
        )
        return Content(reasoning=text) if (text := read_content(thought).text) else None
    return Content(text) if (text := _text_of(part, kind)) is not None else Content.omitting(kind)


def _text_of(part: Json, kind: object) -> str | None:
    text = part.get(_TEXT_PARTS[kind]) if isinstance(kind, str) and kind in _TEXT_PARTS else None
    return text if isinstance(text, str) else None


def _is_media(value: Any) -> bool:
    is_typed = isinstance(value, dict) and value.get("type") in _MEDIA_PARTS
    return is_typed and not _PAYLOADS.isdisjoint(value)


def _is_part(value: object) -> bool:
    is_text = isinstance(value, dict) and _text_of(value, value.get("type")) is not None
    return is_text or _is_media(value)


class TextPart(Nested):
    type: Literal["text"]
    text: str


_Described = str | list[TextPart]
ContentField = Annotated[Content, PlainValidator(read_content, json_schema_input_type=_Described)]
ResultField = Annotated[Content, PlainValidator(read_result, json_schema_input_type=_Described)]
