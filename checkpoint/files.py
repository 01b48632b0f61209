"""Finding a model, in a folder or on the hub, and telling it from every other model."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from . import hub
from .config import CheckpointError, ModelConfig
from .reading import read_config
from .store import memo
from .tensors import SafetensorsReader, TensorReader
from .tokens import configured_end_tokens, grammar_tokenizer, read_tokenizer, stored_tokenizer
from .weights import ADAPTER, INDEX, USE_THE_ORIGINAL, preferred_file, weight_names

NAMED_TEMPLATES = "additional_chat_templates"
_ESSENTIAL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
]
_METADATA_FILES = [
    *_ESSENTIAL_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    f"{NAMED_TEMPLATES}/default.jinja",
    f"{NAMED_TEMPLATES}/tool_use.jinja",
    ADAPTER,
]
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # The hub's commit; a folder has none.
    folder: Path
    config: ModelConfig

    @property
    def shared_name(self) -> str:
        """A name that means the same files to another process, whatever its working folder."""
        return self.name if self.revision else str(self.folder)

    def weight_files(self) -> list[Path]:
        """The safetensors files, which are downloaded if need be, and then checked."""
        paths = [self.folder / name for name in self._weight_names()]
        for path in paths:
            _check_readable(path)
            if self.revision and _is_damaged_download(path):
                raise CheckpointError(f"{path.resolve()} is damaged; delete it to fetch it again")
        return paths

    def reader(self) -> TensorReader:
        files, quantization = self.weight_files(), self.config.quantization
        return quantization.reader(files) if quantization else SafetensorsReader(files)

    def tokenizer(self) -> Tokenizer:
        """A new instance, since callers change its settings."""
        return read_tokenizer(self.name, self.folder)

    def grammar_tokenizer(self) -> LLTokenizer | None:
        """llguidance's tokenizer. None if it cannot tell the bytes of each token."""
        size, ends = self.config.vocab_size, sorted(self.config.end_tokens)
        with suppress(ValueError):
            return grammar_tokenizer(self.tokenizer().to_str(), size, ends)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Digests that are equal wherever the same model is loaded."""
        # Stored KV is filed under these, so they leave out what is added to tokenizer.json.
        ends = configured_end_tokens(self.folder, self.config.vocab_size)
        vocabulary = stored_tokenizer(self.name, self.folder).get_vocab()
        return {
            "weights": self._weights_digest(),
            "configuration": _digest(_identifying(replace(self.config, end_tokens=ends))),
            "tokenizer": _digest(sorted(vocabulary.items())),
        }

    def _weights_digest(self) -> str:
        """A commit stands for its weights, unless it has several sets of them."""
        if not self.revision:
            return _digest([_file_digest(path) for path in self.weight_files()])
        preferred = preferred_file(self.folder, self._file_names())
        return _digest((self.revision, preferred)) if preferred else self.revision

    def _weight_names(self) -> list[str]:
        try:
            names = weight_names(self.name, self.folder, self._file_names())
        except CheckpointError:
            if self.revision:
                hub.list_files(self.name, self.revision)  # If this fails, it is the true cause.
            raise
        if self.revision and not all((self.folder / name).exists() for name in names):
            hub.download_weights(self.name, self.revision, names)
        return names

    def _file_names(self) -> list[str]:
        """A commit's. For a folder, or if the hub has never listed them, those that are here."""
        if self.revision:
            with suppress(CheckpointError):
                return hub.list_files(self.name, self.revision)
        return [path.name for path in self.folder.iterdir() if path.exists()]


def find(name: str, revision: str | None = None) -> Checkpoint:
    """Open a folder or a hub model. Its weights are not downloaded yet."""
    folder = Path(name).expanduser()
    if revision is None:
        for file in _METADATA_FILES:
            _check_readable(folder / file)
        if folder.is_dir():
            return Checkpoint(name, None, folder.resolve(), read_config(name, folder))
    if name.lower().endswith(".gguf"):
        raise CheckpointError(f"{name} is in GGUF format; {USE_THE_ORIGINAL}")
    if folder.is_file():
        raise CheckpointError(f"{name} is a file; name the folder that holds config.json")
    if name.startswith(("/", ".", "~")):
        raise CheckpointError(f"there is no folder {name}; name a folder or a hub model")
    folder = hub.download_metadata(name, revision, _METADATA_FILES, _ESSENTIAL_FILES)
    return Checkpoint(name, folder.name, folder, read_config(name, folder))


def check_drafter(target: Checkpoint, drafter: Checkpoint) -> None:
    """The tokenizers must match. `vocab_size` need not, since models pad their vocabularies."""
    if drafter.identity["tokenizer"] != target.identity["tokenizer"]:
        raise CheckpointError(
            f"{drafter.name} has another vocabulary than {target.name}; "
            "give --draft-model a model of the same family, or ngram"
        )


def _check_readable(path: Path) -> None:
    """A mounted folder often belongs to another user, and a clone may lack its large files."""
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder"
                )
    except PermissionError:
        raise CheckpointError(
            f"cannot read {path} as user {os.getuid()}; allow that, as `chmod -R a+rX` does"
        ) from None
    except OSError:
        pass  # Whoever reads the file says what else is wrong.


def _is_damaged_download(path: Path) -> bool:
    """In the hub's cache, a large file is a link to one that is named by its SHA-256."""
    expected = path.readlink().name if path.is_symlink() else ""
    is_digest = bool(re.fullmatch("[0-9a-f]{64}", expected))
    return is_digest and _file_digest(path, hashlib.sha256) != expected


def _identifying(config: ModelConfig) -> dict[str, object]:
    """A stored format: KV on disk is filed under its digest, so no key may change or go."""
    family = config.family if config.is_native else ""
    return {
        "layers": config.layers,
        "width": config.hidden_size,
        "inner_width": config.intermediate_size,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_size": config.head_size,
        "vocabulary": config.vocab_size,
        "context": config.context,
        "norm_epsilon": config.norm_epsilon,
        "rotary_base": config.rope_theta,
        "tied_head": config.tied_head and config.is_native,
        "end_tokens": sorted(config.end_tokens),
        "family": config.family,
        "rotary_scaling": config.rope_scaling,
        "windows": config.windows,
        "qkv_bias": family == "qwen2",
        "head_norm": family.startswith("qwen3"),
        "parameters": config.parameters,
        "experts": config.experts,
        "picked": config.top_k,
        "shares_sum_to_one": config.norm_topk_prob,
    }


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _file_digest(path: Path, algorithm: Callable[[], Any] = xxhash.xxh3_128) -> str:
    """A hash of the whole file, remembered until the file changes."""

    def hash_content() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest()

    stat = path.stat()
    version = _digest((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return memo(f"{version}-{algorithm().name.lower()}.digest-v2", hash_content)
