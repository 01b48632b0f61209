"""Valid JSON schemas that are hard on a grammar library: deep, wide, cyclic and large."""

import random
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]


def _reference(index: int) -> Schema:
    return {"$ref": f"#/$defs/d{index}"}


def _linked(links: list[Schema]) -> Schema:
    return {"$defs": {f"d{i}": link for i, link in enumerate(links)}, **_reference(0)}


def _object(properties: Schema, required: bool = False) -> Schema:
    names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": names}


def chain(length: int) -> Schema:
    links = [_object({"next": _reference(i + 1)}) for i in range(length)]
    return _linked([*links, {"type": "string"}])


def optional(count: int) -> Schema:
    return _object({f"p{i}": {"type": "string"} for i in range(count)})


def slow_masks(count: int) -> Schema:
    """Each token of a long string is tried against every alternative."""
    lengths = ({"minLength": 2000 + i, "maxLength": 3000 + i} for i in range(count))
    return {"anyOf": [{"type": "string", **each} for each in lengths]}


def _size(chance: random.Random, most: int) -> int:
    """Each order of magnitude is as likely as the next."""
    return round(most ** chance.random())


def _wrapped(chance: random.Random, inner: Schema) -> Schema:
    return chance.choice(
        [
            _object({"a": inner}, required=chance.random() < 0.5),
            {"type": "array", "items": inner, "minItems": chance.choice([0, 1, 50])},
            {"type": "object", "additionalProperties": inner},
            {"anyOf": [inner, {"type": "null"}]},
            {"oneOf": [inner, {"type": "integer"}]},
            {"allOf": [inner]},
        ]
    )


def _deep(chance: random.Random) -> Schema:
    links = [_wrapped(chance, _reference(i + 1)) for i in range(_size(chance, 5000))]
    return _linked([*links, {"type": "string"}])


def _nested(chance: random.Random) -> Schema:
    schema = _pattern(chance) if chance.random() < 0.3 else {"type": "boolean"}
    for _ in range(chance.randint(5, 28)):
        schema = _wrapped(chance, schema)
    return schema


def _doubling(chance: random.Random) -> Schema:
    """Written out, it would have two to the power of its length parts."""
    keyword, length = chance.choice(["allOf", "anyOf", "oneOf", "prefixItems"]), _size(chance, 200)
    links = [
        {keyword: [_reference(i + 1), _wrapped(chance, _reference(i + 1))]} for i in range(length)
    ]
    return _linked([*links, {}])


def _cyclic(chance: random.Random) -> Schema:
    count, keyword = _size(chance, 2000), chance.choice(["anyOf", "anyOf", "allOf"])

    def link() -> Schema:
        others = [_reference(chance.randrange(count)) for _ in range(chance.randint(1, 3))]
        either = [{keyword: others}, _object({"next": {keyword: others}}), {"type": "null"}]
        return chance.choice([others[0], {"anyOf": chance.sample(either, 2)}])

    return _linked([link() for _ in range(count)])


def _wide(chance: random.Random) -> Schema:
    count = _size(chance, 8000)
    return chance.choice(
        [
            lambda: optional(count),
            lambda: slow_masks(count),
            lambda: _object({f"p{i}": {"type": "number"} for i in range(count)}, required=True),
            lambda: {"anyOf": [_object({f"p{i}": {"const": i}}) for i in range(count // 2 + 1)]},
            lambda: {"allOf": [{"anyOf": [optional(2), optional(3)]}] * (count // 8 + 1)},
            lambda: {"patternProperties": {f"^p{i}_.*$": {} for i in range(count)}},
        ]
    )()


def _pattern(chance: random.Random) -> Schema:
    def piece(depth: int) -> str:
        if depth == 0:
            return chance.choice([".", "a", "[a-z ]", r"\w", r"\d", "[^e]", r"\p{L}", "(a|aa)"])
        inner = chance.choice(["", "|"]).join(piece(depth - 1) for _ in range(chance.randint(1, 3)))
        times = _size(chance, 10_000)
        return f"({inner}){chance.choice(['*', '+', '?', f'{{{times}}}', f'{{0,{times}}}'])}"

    lengths = chance.choice([{}, {"minLength": _size(chance, 10**6)}])
    return {"type": "string", "pattern": f"^{piece(chance.randint(1, 7))}$", **lengths}


def _enum(chance: random.Random) -> Schema:
    count = _size(chance, 40_000)
    digits = _size(chance, 400_000 // count)
    values = {f"{chance.getrandbits(4 * digits):x}" for _ in range(count)}
    return {"enum": [chance.choice([value, [value]]) for value in sorted(values)]}


def _bounds(chance: random.Random) -> Schema:
    low, high = sorted(_size(chance, 10**18) for _ in range(2))
    return chance.choice(
        [
            {"type": "array", "items": {"type": "integer"}, "minItems": low, "maxItems": high},
            {"type": "string", "minLength": low, "maxLength": high},
            {"type": "object", "minProperties": low},
            {"type": "number", "minimum": 1 / low, "maximum": high**16 / 3},
            {"type": "integer", "multipleOf": low, "minimum": high},
        ]
    )


KINDS: dict[str, Callable[[random.Random], Schema]] = {
    kind.__name__[1:]: kind
    for kind in (_deep, _nested, _doubling, _cyclic, _wide, _pattern, _enum, _bounds)
}


def generated(seed: int) -> tuple[str, Schema]:
    """A schema, and the name of its kind."""
    name = list(KINDS)[seed % len(KINDS)]
    return name, KINDS[name](random.Random(seed))
