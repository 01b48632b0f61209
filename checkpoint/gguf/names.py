"""Which files a name means: all parts of a split file, or one quantisation in a repository."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..config import CheckpointError

MAGIC = b"GGUF"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|MXFP4)\w*", re.IGNORECASE)
_UNQUANTIZED = re.compile(r"(B?FP?(16|32))?")
# Files that go with a model: for pictures, for quantising it, and llama.cpp's drafting heads.
_COMPANION = re.compile(r"mmproj|^(imatrix|mtp|eagle3|dflash)\b", re.IGNORECASE)
_DEFAULTS = "Q4_K_M", "Q8_0"  # As in llama.cpp.
_HUB = re.compile(r"^(hf|huggingface)\.co/")  # As Ollama names a model there.


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".gguf"


def split_quant(name: str) -> tuple[str, str | None]:
    """`org/model-GGUF:Q4_K_M` is a repository, or a folder, and a quantisation in it."""
    source, colon, quant = name.rpartition(":")
    if not (source and colon) or os.path.exists(os.path.expanduser(name)):
        source, quant = name, None
    return source if os.path.exists(source) else _HUB.sub("", source), quant


def parts_of(file: str) -> list[str]:
    """All that its name implies: model-00002-of-00003.gguf is one of three."""
    if not (part := _PART.fullmatch(file)) or not 0 < int(part[2]) <= int(part[3]):
        return [file]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def models_among(files: Collection[str]) -> list[str]:
    """The first part of each."""
    ggufs = {parts_of(each)[0] for each in files if each.lower().endswith(".gguf")}
    return sorted(each for each in ggufs if not _is_companion(Path(each).name))


def choose(source: str, models: list[str], quant: str | None) -> str:
    if not models:
        raise CheckpointError(f"{source} has no GGUF model; name it without :{quant}")
    distinct = _distinct(models)
    if quant and quant.lower() != "latest":
        wanted, found = quant, _named(models, quant) or _matching(distinct, quant)
    else:
        usual = next(filter(None, (_matching(distinct, each) for each in _DEFAULTS)), [])
        wanted, found = " or ".join(_DEFAULTS), distinct if len(distinct) == 1 else usual
    if len(found) == 1:
        return found[0]
    tags = [tag_of(each, models) for each in found or distinct]
    raise CheckpointError(
        f"{source} {'has several such files' if found else f'has no {wanted}'}; "
        f"name one of {', '.join(tags)}, as in {source}:{tags[0]}"
    )


def tag_of(model: str, models: list[str]) -> str:
    """What chooses it among `models`: its quantisation, or else its file's name."""
    quant = _quant_of(model)
    return quant if quant and _matching(_distinct(models), quant) == [model] else model


def _is_companion(name: str) -> bool:
    """An importance matrix may be named after its source, and a model after its matrix."""
    is_matrix = name.lower().endswith("imatrix.gguf") and _UNQUANTIZED.fullmatch(_quant_of(name))
    return bool(is_matrix or _COMPANION.search(name))


def _quant_of(model: str) -> str:
    return ["", *_QUANT.findall(model)][-1].upper()


def _named(models: list[str], file: str) -> list[str]:
    first = parts_of(file)[0].lower()
    return [each for each in models if first in (each.lower(), Path(each).name.lower())]


def _matching(models: list[str], quant: str) -> list[str]:
    """Q4_K_M means UD-Q4_K_M only if there is no plain one. F16 never means BF16."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}[-./]", re.IGNORECASE)
    exact = [each for each in models if _quant_of(each) == quant.upper()]
    return exact or [each for each in models if word.search(each)]


def _distinct(models: list[str]) -> list[str]:
    """A model that is there both whole and split counts as the whole one."""
    return [each for each in models if _PART.sub(r"\1\4", each) not in {*models} - {each}]
