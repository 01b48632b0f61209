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


def _size(rng: random.Random, most: int) -> int:
    """Each order of magnitude is as likely as the next."""
    return round(most ** rng.random())


def _wrapped(rng: random.Random, inner: Schema) -> Schema:
    return rng.choice(
        [
            _object({"a": inner}, required=rng.random() < 0.5),
            {"type": "array", "items": inner, "minItems": rng.choice([0, 1, 50])},
            {"type": "object", "additionalProperties": inner},
            {"anyOf": [inner, {"type": "null"}]},
            {"oneOf": [inner, {"type": "integer"}]},
            {"allOf": [inner]},
        ]
    )


def _deep(rng: random.Random) -> Schema:
    links = [_wrapped(rng, _reference(i + 1)) for i in range(_size(rng, 5000))]
    return _linked([*links, {"type": "string"}])


def _nested(rng: random.Random) -> Schema:
    schema = _pattern(rng) if rng.random() < 0.3 else {"type": "boolean"}
    for _ in range(rng.randint(5, 28)):
        schema = _wrapped(rng, schema)
    return schema


def _doubling(rng: random.Random) -> Schema:
    """Written out, it would have two to the power of its length parts."""
    keyword, length = rng.choice(["allOf", "anyOf", "oneOf", "prefixItems"]), _size(rng, 200)
    links = [
        {keyword: [_reference(i + 1), _wrapped(rng, _reference(i + 1))]} for i in range(length)
    ]
    return _linked([*links, {}])


def _cyclic(rng: random.Random) -> Schema:
    count, keyword = _size(rng, 2000), rng.choice(["anyOf", "anyOf", "allOf"])

    def link() -> Schema:
        others = [_reference(rng.randrange(count)) for _ in range(rng.randint(1, 3))]
        either = [{keyword: others}, _object({"next": {keyword: others}}), {"type": "null"}]
        return rng.choice([others[0], {"anyOf": rng.sample(either, 2)}])

    return _linked([link() for _ in range(count)])


def _wide(rng: random.Random) -> Schema:
    count = _size(rng, 8000)
    return rng.choice(
        [
            lambda: optional(count),
            lambda: slow_masks(count),
            lambda: _object({f"p{i}": {"type": "number"} for i in range(count)}, required=True),
            lambda: {"anyOf": [_object({f"p{i}": {"const": i}}) for i in range(count // 2 + 1)]},
            lambda: {"allOf": [{"anyOf": [optional(2), optional(3)]}] * (count // 8 + 1)},
            lambda: {"patternProperties": {f"^p{i}_.*$": {} for i in range(count)}},
        ]
    )()


def _pattern(rng: random.Random) -> Schema:
    def piece(depth: int) -> str:
        if depth == 0:
            return rng.choice([".", "a", "[a-z ]", r"\w", r"\d", "[^e]", r"\p{L}", "(a|aa)"])
        inner = rng.choice(["", "|"]).join(piece(depth - 1) for _ in range(rng.randint(1, 3)))
        times = _size(rng, 10_000)
        return f"({inner}){rng.choice(['*', '+', '?', f'{{{times}}}', f'{{0,{times}}}'])}"

    lengths = rng.choice([{}, {"minLength": _size(rng, 10**6)}])
    return {"type": "string", "pattern": f"^{piece(rng.randint(1, 7))}$", **lengths}


def _enum(rng: random.Random) -> Schema:
    count = _size(rng, 40_000)
    digits = _size(rng, 400_000 // count)
    values = {f"{rng.getrandbits(4 * digits):x}" for _ in range(count)}
    return {"enum": [rng.choice([value, [value]]) for value in sorted(values)]}


def _bounds(rng: random.Random) -> Schema:
    low, high = sorted(_size(rng, 10**18) for _ in range(2))
    return rng.choice(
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
