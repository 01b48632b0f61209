"""Finding a model, in a folder or on the hub, and telling it from every other model."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from . import hub
from .config import CheckpointError, ModelConfig
from .families import views_of
from .gguf import names as gguf_names
from .reading import SAMPLING_RANGES, read_config, sampling_defaults
from .store import memo
from .tensors import SafetensorsReader, TensorReader
from .tokens import (
    NAMED_TEMPLATES,
    chat_templates,
    configured_end_tokens,
    grammar_tokenizer,
    named_tokens,
    read_tokenizer,
    stored_tokenizer,
)
from .views import ViewReader
from .weights import (
    ADAPTER,
    GPTQ_SETTINGS,
    INDEX,
    is_in_stage,
    preferred_file,
    shards_of_stage,
    weight_names,
)

if TYPE_CHECKING:
    from .gguf.model import GgufModel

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
    GPTQ_SETTINGS,
]
_LATER_FIELDS = (  # Of `ModelConfig`; see `_identifying`.
    *("nope_layers", "embedding_multiplier", "attention_scale", "logits_multiplier"),
    *("rotary_share", "local_rope_theta", "global_kv", "shared_kv_layers", "attention_softcap"),
    *("logits_softcap", "glu", "shared_sizes", "dense_layers", "wide_layers", "per_layer_size"),
    *("variant", "latent", "state", "state_layers", "expert_groups", "top_groups"),
    *("encoder", "pooling"),
)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    """A model in transformers' layout."""

    name: str
    revision: str | None  # The hub's commit; a folder has none.
    folder: Path
    config: ModelConfig

    @property
    def shared_name(self) -> str:
        """A name that means the same files to another process, whatever its working folder."""
        return self.name if self.revision else str(self.folder)

    @property
    def private_folder(self) -> Path | None:
        """Where its packed weights go, if others must not read them."""
        return None

    def weight_files(self) -> list[Path]:
        """They are downloaded if need be, and then checked. A stage downloads only its own."""
        paths = [self.folder / name for name in self._weight_names()]
        for path in paths:
            _check_readable(path)
            if self.revision and _is_damaged_download(path):
                raise CheckpointError(f"{path.resolve()} is damaged; delete it to fetch it again")
        return paths

    def reader(self) -> TensorReader:
        files, quantization = self.weight_files(), self.config.quantization
        stored = quantization.reader(files) if quantization else SafetensorsReader(files)
        return ViewReader(self.name, stored, views_of(self.config))

    def tokenizer(self) -> Tokenizer:
        """A new instance, since callers change its settings."""
        return read_tokenizer(self.name, self.folder)

    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, as a chat template knows them."""
        return named_tokens(self.folder)

    def chat_templates(self) -> dict[str, str]:
        """Their sources, by name."""
        return chat_templates(self.folder)

    def chat_prefix(self) -> list[int]:
        """Tokens that begin a chat, whether or not its template writes them."""
        return []

    def sampling_defaults(self) -> dict[str, Any]:
        return sampling_defaults(self.folder)

    def grammar_tokenizer(self) -> LLTokenizer | None:
        """llguidance's tokenizer. None if it cannot tell the bytes of each token."""
        size, ends = self.config.vocab_size, sorted(self.config.end_tokens)
        with suppress(ValueError):
            return grammar_tokenizer(self.tokenizer().to_str(), size, ends)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Digests that are equal wherever the same model is loaded."""
        config, vocabulary = self._identified()
        return {
            "weights": self._weights_digest(),
            "configuration": _digest(_identifying(config)),
            "tokenizer": _digest(sorted(vocabulary.items())),
        }

    def _identified(self) -> tuple[ModelConfig, dict[str, int]]:
        """Stored KV is filed under these, so they leave out what is added to tokenizer.json."""
        ends = configured_end_tokens(self.folder, self.config.vocab_size)
        vocabulary = stored_tokenizer(self.name, self.folder).get_vocab()
        return replace(self.config, end_tokens=ends), vocabulary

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
        if self.revision:
            names = shards_of_stage(self.config, self.folder, names)
            if not all((self.folder / name).exists() for name in names):
                hub.download_weights(self.name, self.revision, names)
        return names

    def _file_names(self) -> list[str]:
        return _file_names(self.name, self.revision, self.folder)


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    """A model in one GGUF file, or in its parts. Nothing else in its folder is read."""

    repository: str  # On the hub; empty for local files.
    tag: str  # What follows the repository's name.
    parts: list[str]  # Within the folder.
    model: "GgufModel" = field(repr=False, compare=False)

    @property
    def shared_name(self) -> str:
        return (
            f"{self.repository}:{self.tag}" if self.revision else str(self.folder / self.parts[0])
        )

    def reader(self) -> TensorReader:
        """The converter has applied a family's views, but in older files not a latent's."""
        views = views_of(self.config) if self.config.latent else {}
        return ViewReader(self.name, self.model.weights.reader(self.weight_files()), views)

    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer.build()

    def named_tokens(self) -> dict[str, str]:
        return self.model.tokenizer.named_tokens()

    def chat_templates(self) -> dict[str, str]:
        return self.model.tokenizer.chat_templates()

    def chat_prefix(self) -> list[int]:
        return self.model.tokenizer.leading_tokens()  # Exporters count on llama.cpp to add them.

    def sampling_defaults(self) -> dict[str, Any]:
        given = self.model.sampling
        return {
            key: int(given[key]) if key == "top_k" else given[key]
            for key, (low, high) in SAMPLING_RANGES.items()
            if key in given and low <= given[key] <= high
        }

    def _identified(self) -> tuple[ModelConfig, dict[str, int]]:
        return self.config, self.model.tokenizer.vocabulary()

    def _weights_digest(self) -> str:
        return _digest((self.revision, self.parts)) if self.revision else super()._weights_digest()

    def _weight_names(self) -> list[str]:
        weights = self.model.weights
        own = (place for name, place in weights.places.items() if is_in_stage(self.config, name))
        wanted = sorted({self.parts[weights.parts[place.tensor]] for place in own})
        wanted = wanted if self.config.stage else self.parts
        if self.revision and not all((self.folder / part).exists() for part in wanted):
            hub.download_weights(self.repository, self.revision, wanted)
        return self.parts


def find(
    name: str,
    revision: str | None = None,
    in_transformers: bool = False,
    read: Callable[[str, Path], ModelConfig] = read_config,
    more_files: Sequence[str] = (),
) -> Checkpoint:
    """Open a folder, a GGUF file or a hub model. Its weights are not downloaded yet.

    `in_transformers` leaves even a native family to transformers' modules. `read` may need
    `more_files` than config.json and the tokenizer's.
    """
    found = _find(name, revision, read, more_files)
    if not (in_transformers and found.config.is_native):
        return found
    if isinstance(found, GgufCheckpoint):
        raise CheckpointError(f"{name} is a GGUF, which runs only natively; give no --model-impl")
    return replace(found, config=read_config(found.name, found.folder, in_transformers))


def _find(
    name: str,
    revision: str | None,
    read: Callable[[str, Path], ModelConfig],
    more_files: Sequence[str],
) -> Checkpoint:
    source, quant = gguf_names.split_quant(name)
    path = Path(source).expanduser()
    if revision is None:
        for file in path, *(path / each for each in _METADATA_FILES):
            _check_readable(file)
    if revision is None and path.is_dir():
        folder = path.resolve()
    elif revision is None and path.is_file():
        if not gguf_names.is_gguf(path):
            raise CheckpointError(
                f"{source} is not a GGUF file; name one, or the folder that holds config.json"
            )
        if quant:
            raise CheckpointError(f"{source} is one file; name it without :{quant}")
        return _open_gguf(name, "", None, path.parent.resolve(), path.name, [path.name])
    elif source.lower().endswith(".gguf") and not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise CheckpointError(f"there is no file {source}; name a GGUF file, or REPO:QUANT")
    elif source.startswith(("/", ".", "~")):
        raise CheckpointError(f"there is no folder {source}; name a folder or a hub model")
    else:
        wanted = (
            ([], [])
            if quant
            else ([*_METADATA_FILES, *more_files], [*_ESSENTIAL_FILES, *more_files])
        )
        folder = hub.download_metadata(source, revision, *wanted)
        revision = folder.name

    files = _file_names(source, revision, folder)
    has_safetensors = any(each.endswith(".safetensors") and "/" not in each for each in files)
    if quant or (gguf_names.models_among(files) and not has_safetensors):
        file = gguf_names.choose(source, gguf_names.models_among(files), quant)
        return _open_gguf(name, source if revision else "", revision, folder, file, files)
    return Checkpoint(source, revision, folder, read(source, folder))


def check_drafter(target: Checkpoint, drafter: Checkpoint) -> None:
    """The tokenizers must match. `vocab_size` need not, since models pad their vocabularies."""
    if drafter.identity["tokenizer"] == target.identity["tokenizer"]:
        return
    # A GGUF's identity has the tokens that files beside tokenizer.json add, and a folder's has not.
    size = min(target.config.vocab_size, drafter.config.vocab_size)

    def tokens(checkpoint: Checkpoint) -> dict[int, str]:
        """A GGUF spells SentencePiece's spaces out in the tokens that were added."""
        vocabulary = checkpoint.tokenizer().get_vocab().items()
        return {
            id: t.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") for t, id in vocabulary if id < size
        }

    if tokens(drafter) != tokens(target):
        raise CheckpointError(
            f"{drafter.name} has another vocabulary than {target.name}; "
            "give --draft-model a model of the same family, or ngram"
        )


def _open_gguf(
    name: str, repository: str, revision: str | None, folder: Path, file: str, files: list[str]
) -> GgufCheckpoint:
    from .gguf.model import read_model  # Its library is slow to import.

    parts, readers = gguf_names.parts_of(file), {}
    for part in parts:
        if (path := folder / part).is_file():
            _check_readable(path)
            readers[str(path)] = partial(_read_range, path)
        elif revision and part in files:
            readers[f"{repository}/{part}"] = partial(hub.read_range, repository, revision, part)
        else:
            raise CheckpointError(f"{name} lacks {part}; copy or download it again")
    model, tag = read_model(readers), gguf_names.tag_of(parts[0], gguf_names.models_among(files))
    return GgufCheckpoint(name, revision, folder, model.config, repository, tag, parts, model)


def _read_range(path: Path, start: int, count: int) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count), path.stat().st_size
    except OSError as error:
        raise CheckpointError(f"cannot read {path} ({error.strerror})") from None


def _file_names(name: str, revision: str | None, folder: Path) -> list[str]:
    """A commit's. For a folder, or if the hub has never listed them, those that are here."""
    if revision:
        with suppress(CheckpointError):
            return hub.list_files(name, revision)
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return [path.relative_to(folder).as_posix() for path in paths if os.path.exists(path)]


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
    plain = ModelConfig(0, 0, 0, 0, 0, 0, 0, 0)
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
        # A field that was added since counts only where it is set.
        **{
            key: own
            for key in _LATER_FIELDS
            if (own := getattr(config, key)) != getattr(plain, key)
        },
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
