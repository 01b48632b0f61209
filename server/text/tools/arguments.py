"""A call's arguments, between JSON and a family's own syntax. Readers give JSON as they go."""

import json
from itertools import islice
from typing import Any

import msgspec
import regex

from ....grammar.arguments import alternatives, is_text, type_of
from ....grammar.messages import Quotes, Syntax, Tags
from ..scanner import END, Reading, Scanner, Sink, any_of, loosely
from .formats import CallFormat

Json = dict[str, Any]

_MOST_KEYS, _LONGEST_KEY = 256, 64  # In a pattern, which the router's loop waits to compile.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As Jinja prints them.
_OPEN_STRING = r'"(?:[^"\\\n]|\\.)*+'
_ENDS_IN_JSON_STRING = regex.compile(
    rf'(?=\s*["\[{{])(?:[\s\d{{}}\[\],:.+\-eE]|true|false|null|{_OPEN_STRING}")*+{_OPEN_STRING}'
)


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_arguments(syntax: Syntax | None, arguments: object) -> str:
    match syntax, arguments:
        case Tags() as tags, dict(members):
            return "".join(_as_element(tags, key, value) for key, value in members.items())
        case Quotes(quote), dict():
            return _with_quotes(quote, arguments)
    return dumps(arguments)


def read_arguments(
    scanner: Scanner, calls: CallFormat, schema: Json, stop: str, sink: Sink
) -> Reading[bool]:
    """False if the text ends first, or `stop` matches outside a string."""
    if isinstance(syntax := calls.syntax, Quotes):
        return (yield from _read_quoted(scanner, syntax.quote, _properties(schema), stop, sink))
    if isinstance(syntax, Tags) and not (yield from scanner.take(r"\s*+(?=\{)")):
        return (yield from _read_tags(scanner, calls, syntax, schema, sink))
    return (yield from read_object(scanner, stop, sink))


def read_object(scanner: Scanner, stop: str, sink: Sink, depth: int = 0) -> Reading[bool]:
    """JSON, up to the brace that closes it. `depth` braces are open already."""
    while found := (yield from scanner.until(f'[{{}}"]|(?P<stop>{stop})', sink)):
        if found["stop"]:
            scanner.put_back(found[0])
            break
        sink(found[0])
        if found[0] == '"':
            yield from _read_json_string(scanner, sink)
        elif not (depth := depth + (1 if found[0] == "{" else -1)):
            return True
    return False


def _properties(schema: Json) -> Json:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def _read_json_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    while found := (yield from scanner.until(r'(?s)\\.|"', sink)):
        sink(found[0])
        if found[0] == '"':
            return


def _read_bare_string(scanner: Scanner, closing: str, sink: Sink) -> Reading[None]:
    sink('"')
    if (yield from scanner.until(closing, lambda text: sink(dumps(text)[1:-1]))):
        sink('"')


def _read_tags(
    scanner: Scanner, calls: CallFormat, tags: Tags, schema: Json, sink: Sink
) -> Reading[bool]:
    key, properties = r"(?P<key>[^<>\n\"]{1,256}+)", _properties(schema)
    opening = loosely(tags.before, s=key)
    if tags.before_json:
        opening = f"(?P<string>{opening})|{loosely(tags.before_json, s=key)}"
    # A line break beside a tag is the format's, and any other whitespace the value's.
    closing = r"\n?" * tags.after.startswith("\n") + loosely(tags.after)
    following = any_of([])  # What shows that a value's end tag was left out.
    if calls.forgets_end_tags:
        keys = islice((key for key in properties if len(key) <= _LONGEST_KEY), _MOST_KEYS)
        inner, *outer = calls.tail.split()
        tail = rf"{regex.escape(inner)}\s*+(?:{any_of([*outer, *calls.triggers])}|{END})"
        following = f"{loosely(tags.before, s=any_of(keys))}|{tail}"
        closing = rf"(?:{closing}|\n(?={following}))"
    separator = ""
    sink("{")
    while found := (yield from scanner.take(rf"\s*+(?:{opening})")):
        sink(f"{separator}{dumps(found['key'])}: ")
        separator = ", "
        has_break = tags.before.endswith("\n") and (yield from scanner.take(r"\n"))
        if has_break and (yield from scanner.peek(following)):  # It also ends an empty value.
            scanner.put_back("\n")
        allowed = [{}] if tags.before_json else alternatives(properties.get(found["key"]), schema)
        is_string = is_text(allowed) and all(type_of(each) == "string" for each in allowed)
        if is_string or found.groupdict().get("string"):
            yield from _read_bare_string(scanner, closing, sink)
        else:
            yield from _read_typed(scanner, closing, allowed, sink)
    if scanner.ended and regex.fullmatch(opening, scanner.held.lstrip(), partial=True):
        scanner.held = ""  # At most a part of a tag.
        return False
    sink("}")
    return True


def _read_typed(scanner: Scanner, closing: str, allowed: list[Json], sink: Sink) -> Reading[None]:
    """The first closing tag ends the value, unless that lies in a string of well-formed JSON."""
    if not (found := (yield from scanner.until(closing, (pieces := []).append))):
        return
    value, first_tag = "".join(pieces), found[0]
    longer = [value]
    while found and not is_text(allowed) and _ENDS_IN_JSON_STRING.fullmatch("".join(longer)):
        longer.append(found[0])
        found = yield from scanner.until(closing, longer.append)
    if found and _kind_of("".join(longer)):
        value = "".join(longer)
    else:
        rest = "".join(longer[1:]) + (found[0] if found else "")
        scanner.put_back(rest.removeprefix(first_tag))
    sink(_typed(value, allowed))


def _read_quoted(
    scanner: Scanner, quote: str, properties: Json, stop: str, sink: Sink
) -> Reading[bool]:
    closing, brackets, is_key = regex.escape(quote), list[str](), False
    marks = rf"{closing}|[{{}}\[\],]|(?P<stop>{stop})"
    # A key is bare, and may have colons of its own, as `xml:lang` does.
    value = rf'\s*+(?:{closing}|["{{\[\d-]|true|false|null)'
    rest_of_key = rf"(?:[^\W\d][\w.-]{{0,255}}+:){{1,8}}?(?={value})"
    whole_keys = properties.keys() - {key.partition(":")[0] for key in properties if ":" in key}
    while found := (yield from scanner.until(marks + "|:" * is_key, (pieces := []).append)):
        mark, word = found[0], "".join(pieces).strip()
        if found["stop"]:
            scanner.put_back(mark)
            break
        may_go_on = word and mark == ":" and not (len(brackets) == 1 and word in whole_keys)
        if may_go_on and (rest := (yield from scanner.take(rest_of_key))):
            word += f":{rest[0][:-1]}"
        if word:
            sink(dumps(word) if mark == ":" else _typed(word, [{}]))
        if mark == quote:
            yield from _read_bare_string(scanner, closing, sink)
            continue
        sink(f"{mark} " if mark in ",:" else mark)
        brackets = brackets[:-1] if mark in "}]" else brackets + [mark] * (mark in "{[")
        if not brackets:
            return True
        is_key = mark in "{," and brackets[-1] == "{"
        if (yield from scanner.take(r'\s*+"')):
            sink('"')
            yield from _read_json_string(scanner, sink)
    return False


def _typed(text: str, allowed: list[Json]) -> str:
    """As JSON. `42` is a string where the schema allows one, and no number."""
    literal = _FROM_PYTHON.get(text.strip(), text.strip())
    if not (kind := _kind_of(literal)):
        return dumps(text)
    types = set(map(type_of, allowed))
    if is_text(allowed):
        types.remove("string")  # Its quotes would be part of it.
    elif "string" not in types or None in types:
        return literal
    return literal if kind in types or (kind == "integer" and "number" in types) else dumps(text)


def _kind_of(text: str) -> str | None:
    """Its JSON type, or None if it is not JSON."""
    try:
        return type_of({"const": msgspec.json.decode(text)})
    except (msgspec.DecodeError, RecursionError):
        return None


def _as_element(tags: Tags, key: str, value: object) -> str:
    if isinstance(value, str):
        return tags.before % key + value + tags.after
    return (tags.before_json or tags.before) % key + dumps(value) + tags.after


def _with_quotes(quote: str, value: object) -> str:
    match value:
        case str():
            return quote + value + quote
        case list():
            return f"[{','.join(_with_quotes(quote, each) for each in value)}]"
        case dict():
            members = (f"{key}:{_with_quotes(quote, value[key])}" for key in sorted(value))
            return f"{{{','.join(members)}}}"
    return dumps(value)
