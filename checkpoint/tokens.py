"""A checkpoint's tokenizer, its named special tokens, its end tokens and its chat templates."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from llguidance import LLTokenizer
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

from . import words
from .config import CheckpointError, read_json, read_text

NAMED_TEMPLATES = "additional_chat_templates"
USED_TEMPLATES = "default", "tool_use"  # No request can choose another.

_LISTED = "added_tokens_decoder"
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# Of transformers' tokenizer classes, for a checkpoint that names none: Gemma's, GPT's and Llama's.
_DEFAULT_ENDS = "<eos>", "<|endoftext|>", "</s>"


class _Added(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool | msgspec.UnsetType = msgspec.UNSET  # Its default depends on `special`.
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Numbered(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_Numbered]


def stored_tokenizer(name: str, folder: Path) -> Tokenizer:
    """From tokenizer.json alone."""
    try:
        tokenizer = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"{name} has no usable tokenizer.json ({error}); add one to the checkpoint"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_tokenizer(name: str, folder: Path) -> Tokenizer:
    """With the tokens that the files beside it add, at the ids that transformers gives them."""
    tokenizer, settings = stored_tokenizer(name, folder), _settings(folder)
    older = {} if _LISTED in settings else read_json(folder / "added_tokens.json")
    try:
        listed = msgspec.convert(settings.get(_LISTED) or {}, dict[int, _Added], str_keys=True)
        older_ids = msgspec.convert(older, dict[str, int])
    except msgspec.ValidationError as error:
        source = "added_tokens.json" if older else f"{_LISTED} in tokenizer_config.json"
        raise CheckpointError(f"{name} has a bad {source} ({error}); mend it") from None
    stored = tokenizer.get_added_tokens_decoder()
    tokens = {id: AddedToken(**msgspec.to_builtins(listed[id])) for id in sorted(listed)}
    tokenizer.add_tokens([token for id, token in tokens.items() if token != stored.get(id)])

    known = {each.content for each in tokenizer.get_added_tokens_decoder().values()}
    specials = [*named_tokens(folder).values(), *_unnamed_tokens(settings)]
    rest = [*sorted(older_ids, key=older_ids.__getitem__), *specials]
    tokenizer.add_tokens([AddedToken(t, special=t in specials) for t in rest if t not in known])
    if read_json(folder / "config.json").get("model_type") == "mistral3":
        _split_as_tekken(tokenizer)
    return tokenizer


def _split_as_tekken(tokenizer: Tokenizer) -> None:
    """Mistral Small 3.1's tokenizer.json lacks the pattern that it was trained with."""
    steps = tokenizer.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence) and isinstance(steps[0], pre_tokenizers.Split):
        steps[0] = pre_tokenizers.Split(Regex(words.TEKKEN), "isolated")


def named_tokens(folder: Path) -> dict[str, str]:
    """Such as `eos_token`, in the order in which transformers adds them to a tokenizer."""
    settings = dict.fromkeys(_STANDARD_NAMES) | _settings(folder)
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings |= extra
    named = ((key, _text(value)) for key, value in settings.items() if key.endswith("_token"))
    return {key: text for key, text in named if text}


def _unnamed_tokens(settings: dict[str, Any]) -> list[str]:
    for key in "extra_special_tokens", "additional_special_tokens":
        if (tokens := settings.get(key)) and isinstance(tokens, list):
            return [text for each in tokens if (text := _text(each))]
    return []


def _settings(folder: Path) -> dict[str, Any]:
    """In the older layout, special_tokens_map.json overrides tokenizer_config.json."""
    settings = read_json(folder / "tokenizer_config.json")
    if _LISTED not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
    return settings


def _text(token: object) -> str:
    """A token is written as its text, or as an object with its text in `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def configured_end_tokens(folder: Path, vocab_size: int) -> frozenset[int]:
    """Those that config.json and generation_config.json give by id."""
    paths = folder / "config.json", folder / "generation_config.json"
    return frozenset().union(*(_end_ids(path, read_json(path), vocab_size) for path in paths))


def _end_ids(path: Path, fields: dict[str, Any], vocab_size: int) -> frozenset[int]:
    given = fields.get("eos_token_id")
    listed = [id for id in (given if isinstance(given, list) else [given]) if id is not None]
    try:
        ids = msgspec.convert(listed, list[int], strict=False)
    except msgspec.ValidationError:
        raise CheckpointError(f"{path}: eos_token_id is {given!r}; give token ids") from None
    return frozenset(id for id in ids if 0 <= id < vocab_size)


def end_tokens(name: str, folder: Path, vocab_size: int) -> frozenset[int]:
    """With the tokenizer's own, which is often the only one that a fine-tune has changed."""
    ends, path = configured_end_tokens(folder, vocab_size), folder / "config.json"
    if not ends and isinstance(nested := read_json(path).get("text_config"), dict):
        ends = _end_ids(path, nested, vocab_size)
    text = named_tokens(folder).get("eos_token")
    if (ends and not text) or not (
        folder / "tokenizer.json"
    ).exists():  # A plan needs no tokenizer.
        return ends
    if text and _added_id(folder, text) in ends:  # Building the tokenizer would slow each start.
        return ends
    ids = map(read_tokenizer(name, folder).token_to_id, [text] if text else _DEFAULT_ENDS)
    id = next((each for each in ids if each is not None), None)
    return ends | {id} if id is not None and id < vocab_size else ends


def _added_id(folder: Path, text: str) -> int | None:
    """The id that tokenizer.json gives an added token, found without decoding the vocabulary."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        file = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile)
        return next((each.id for each in file.added_tokens if each.content == text), None)


def chat_templates(folder: Path) -> dict[str, str]:
    """Jinja files come first, as in transformers. A processor's JSON is the last resort."""
    paths = [("default", folder / "chat_template.jinja")]
    paths += [(name, folder / NAMED_TEMPLATES / f"{name}.jinja") for name in USED_TEMPLATES]
    in_files = {name: read_text(path) for name, path in paths if path.exists()}
    if "default" in in_files:
        return {name: source for name, source in in_files.items() if source}
    for file in "tokenizer_config.json", "chat_template.json":
        if in_json := templates_by_name(read_json(folder / file).get("chat_template")):
            return in_json | in_files
    return in_files


def templates_by_name(templates: Any) -> dict[str, str]:
    """`chat_template` is one template, a list of named ones, or a map of them."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return templates
    return {"default": templates} if templates else {}


def grammar_tokenizer(tokenizer_json: str, vocab_size: int, ends: list[int]) -> LLTokenizer:
    """llguidance's tokenizer, with exactly the model's tokens, so that it never forces another.

    Raises ValueError if it cannot tell the bytes of each token.
    """
    eos = ends or None  # Its own guess is often wrong.
    try:
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=eos)
    except ValueError:  # Truncating is slow, and seldom needed.
        truncated = _truncated(tokenizer_json, vocab_size)
        return LLTokenizer(truncated, n_vocab=vocab_size, eos_token=eos)


def _truncated(tokenizer_json: str, size: int) -> str:
    """Without the tokens from `size` on, and the merges that need them."""
    tokenizer = json.loads(tokenizer_json)
    tokenizer["added_tokens"] = [each for each in tokenizer["added_tokens"] if each["id"] < size]
    model = tokenizer["model"]
    if isinstance(model["vocab"], list):  # Unigram.
        del model["vocab"][size:]
    else:
        kept = model["vocab"] = {text: id for text, id in model["vocab"].items() if id < size}
        merges = model.get("merges", [])
        model["merges"] = [[a, b] for a, b in merges if a in kept and b in kept and a + b in kept]
    return json.dumps(tokenizer)
