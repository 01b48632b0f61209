"""A function's schema as a rule for arguments that are not written in JSON.

Whatever such a syntax cannot hold to its schema, as a string with a pattern, stays JSON. Those
who read the arguments accept that too, so no keyword goes unenforced.
"""

import json
import re
from typing import Any

from .messages import Constraint, Quotes, Tags
from .rules import Rules

Json = dict[str, Any]

_BARE_KEY = r'[^\s<>"{}\[\],:]{1,256}'

_DEFINITIONS = "$defs", "definitions"
_NOTES = {"title", "description", "default", "examples", "$schema", "x-guidance", *_DEFINITIONS}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_AMBIGUOUS = re.compile(r"<|^\s*(None|null)\s*$")  # Written bare, it could read as a tag or a null.
_MOST_ALTERNATIVES = 1024
_MOST_PROPERTIES, _MOST_RULES, _MOST_DEPTH, _MOST_GROWTH = 64, 1024, 6, 1 << 20


def in_syntax(constraint: Constraint, json_rule: str) -> str | None:
    """The rule in the constraint's syntax, or None if the arguments must be JSON."""
    if not constraint.syntax or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json_rule):
        return None
    writer = _Writer(json.loads(json_rule.removeprefix("%json ")), Rules(constraint.tokens))
    (root, *others), syntax = alternatives(writer.root, writer.root) or [{}], constraint.syntax
    if others or not _is_plain_object(root):
        return None
    start = writer.tags(root, syntax) if isinstance(syntax, Tags) else writer.object(root, syntax)
    rule = f"%lark {{\n{writer.rules.grammar(start)}\n}}"
    return rule if len(rule) < len(json_rule) + _MOST_GROWTH else None


def alternatives(schema: object, root: Json) -> list[Json]:
    """What a schema allows, through `$ref`, `anyOf`, `enum` and lists of types, without notes."""
    found: list[Json] = []
    pending, seen = [schema], set()

    def has_room(more: list[Any]) -> bool:
        return len(found) + len(seen) + len(pending) + len(more) <= _MOST_ALTERNATIVES

    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        own = {k: v for k, v in each.items() if k not in _NOTES} if isinstance(each, dict) else {}
        match own:
            case {"$ref": str(ref), **rest} if not rest and (target := _definition(ref, root)):
                pending.append(target)
            case {"anyOf": list(members), **rest} | {"oneOf": list(members), **rest} if (
                not rest and has_room(members)
            ):
                pending += members
            case {"enum": list(values), **rest} if rest.keys() <= {"type"} and has_room(values):
                found += ({"const": value} for value in values)
            case {"const": value, **rest} if rest.keys() <= {"type"}:
                found.append({"const": value})
            case {"type": list(types)} if len(types) <= len(_TYPES):
                found += (own | {"type": kind} for kind in types)
            case _:
                found.append(own)
    return found


def type_of(alternative: Json) -> str | None:
    """Its JSON type, if it states one."""
    kind = _TYPES[type(alternative["const"])] if "const" in alternative else alternative.get("type")
    return kind if isinstance(kind, str) else None


def is_text(allowed: list[Json]) -> bool:
    """Whether these alternatives are plain strings, with at most a null beside them."""
    types = {type_of(each) if len(each) == 1 else None for each in allowed}
    constants = (each.get("const") for each in allowed)
    is_ambiguous = any(isinstance(each, str) and _AMBIGUOUS.search(each) for each in constants)
    return types - {"null"} == {"string"} and not is_ambiguous


def _definition(ref: str, root: Json) -> object:
    match ref.split("/"):
        case ["#", group, name] if isinstance(root.get(group), dict):
            return root[group].get(name)
    return None


def _is_plain_object(schema: Json) -> bool:
    """Whether a rule for the listed properties alone would keep to this schema."""
    properties = schema.get("properties", {})
    return (
        schema.get("type") == "object"
        and schema.keys() <= _OBJECT_KEYWORDS
        and (bool(properties) or schema.get("additionalProperties") is False)
        and len(properties) <= _MOST_PROPERTIES
        and all(
            re.fullmatch(_BARE_KEY, key) and isinstance(each, dict)
            for key, each in properties.items()
        )
        and properties.keys() >= set(schema.get("required", ()))
    )


class _Writer:
    def __init__(self, root: Json, rules: Rules) -> None:
        self.root, self.rules = root, rules

    def tags(self, schema: Json, tags: Tags) -> str:
        return " ".join(
            f"({self._element(key, each, tags)}){'?' * (key not in schema.get('required', ()))}"
            for key, each in schema.get("properties", {}).items()
        )

    def object(self, schema: Json, quotes: Quotes, depth: int = 0) -> str:
        """Its keys are sorted, as templates write them."""
        literal, properties = self.rules.literal, schema.get("properties", {})
        members = [
            (self.rules.named(f"{literal('%s:', key)} {self._value(each, quotes, depth)}"), key)
            for key, each in sorted(properties.items())
        ]
        required = schema.get("required", ())
        later = [f'("," {member}){"?" * (key not in required)}' for member, key in members]
        first_required = next((at for at, (_, key) in enumerate(members) if key in required), None)
        firsts = members if first_required is None else members[: first_required + 1]
        choices = [" ".join([member, *later[at + 1 :]]) for at, (member, _) in enumerate(firsts)]
        inner = f"({' | '.join(choices)}){'?' * (not required)}" if choices else ""
        return f'"{{" {inner} "}}"'

    def _element(self, key: str, schema: Json, tags: Tags) -> str:
        rules, allowed = self.rules, alternatives(schema, self.root)
        before, after = rules.literal(tags.before, key), rules.literal(tags.after)
        before_json = rules.literal(tags.before_json or tags.before, key)
        if not is_text(allowed):
            return f"{before_json} {self._json(schema)} {after}"
        choices = [f"{before} {each}" for each in self._strings(allowed, tags.after)]
        if any(type_of(each) == "null" for each in allowed):
            choices.append(f"{before_json} {rules.literal('null' + tags.after)}")
        return " | ".join(choices)

    def _value(self, schema: Json, quotes: Quotes, depth: int) -> str:
        allowed = alternatives(schema, self.root)
        others = [each for each in allowed if each != {"type": "null"}]
        goes_deeper = depth < _MOST_DEPTH and len(self.rules) < _MOST_RULES
        match others:
            case _ if is_text(others) and {"const": None} not in others:
                quote = self.rules.literal(quotes.quote)
                choices = [f"{quote} {each}" for each in self._strings(others, quotes.quote)]
            case [only] if goes_deeper and _is_plain_object(only):
                choices = [self.object(only, quotes, depth + 1)]
            case [{"type": "array", "items": dict(items), **rest}] if goes_deeper and not rest:
                item = self.rules.named(self._value(items, quotes, depth + 1))
                choices = [f'"[" ({item} ("," {item})*)? "]"']
            case _:
                return self._json(schema)
        null = ' | "null"' if others != allowed else ""
        return f"({' | '.join(choices)}{null})"

    def _strings(self, allowed: list[Json], closing: str) -> list[str]:
        """The strings among these alternatives, each with its closing."""
        if {"type": "string"} in allowed:
            tag = closing.strip()  # A reader ends the string there, whatever is around it.
            return [f"{self.rules.text_until(tag)} {self.rules.literal(closing.partition(tag)[2])}"]
        values = (each["const"] for each in allowed if type_of(each) == "string")
        return [self.rules.literal(f"%s{closing}", value) for value in values]

    def _json(self, schema: Json) -> str:
        shared = ("x-guidance", *(_DEFINITIONS if "$ref" in json.dumps(schema) else ()))
        whole = schema | {key: self.root[key] for key in shared if key in self.root}
        return self.rules.named(f"%json {json.dumps(whole, ensure_ascii=False)}")
