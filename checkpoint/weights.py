"""Which of a checkpoint's files hold its weights, or why none do."""

import re
from collections.abc import Collection
from pathlib import Path

from .config import CheckpointError, ModelConfig, read_json
from .tensors import without_towers

INDEX, ADAPTER = "model.safetensors.index.json", "adapter_config.json"
GPTQ_SETTINGS = "quantize_config.json"

_SINGLE = "model.safetensors"
_SHARD = re.compile(r"(model[^/]*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")


def weight_names(name: str, folder: Path, files: Collection[str]) -> list[str]:
    """Of `files`, those that transformers would load, or else a set of shards with no index."""
    first = _first_choice(folder, files)
    if first.endswith(".safetensors"):
        wanted = [first]
    elif isinstance(index := read_json(folder / first).get("weight_map"), dict) and index:
        wanted = sorted({Path(str(shard)).name for shard in index.values()})
    else:
        wanted = _numbered_shards(name, files)
    if not wanted:
        refuse_other_formats(name, folder, files)
        raise _no_weights(name, files)
    if missing := [each for each in wanted if each not in files]:
        others = f" and {len(missing) - 1} more of its {len(wanted)} shards" if missing[1:] else ""
        raise CheckpointError(f"{name} lacks {missing[0]}{others}; copy or download it again")
    return wanted


def shards_of_stage(config: ModelConfig, folder: Path, names: list[str]) -> list[str]:
    """Of a checkpoint's `weight_names`, those that have a tensor of the config's stage."""
    index = read_json(folder / INDEX).get("weight_map") if config.stage else None
    if not isinstance(index, dict):
        return names
    wanted = {Path(str(file)).name for tensor, file in index.items() if is_in_stage(config, tensor)}
    return [name for name in names if name in wanted] or names


def is_in_stage(config: ModelConfig, tensor: str) -> bool:
    """Tied embeddings may be stored under either name, so both ends then look at both."""
    name = without_towers(tensor).removeprefix("model.")
    if layer := re.match(r"layers\.(\d+)\.", name):
        return int(layer[1]) in config.own_layers
    first, last = config.is_first_stage, config.is_last_stage
    if config.per_layer_size:  # Every layer looks its tokens up.
        return True
    if name.startswith("embed_tokens."):
        return first or (last and config.tied_head)
    return last or (first and config.tied_head and name.startswith("lm_head."))


def preferred_file(folder: Path, files: Collection[str]) -> str | None:
    """The file that is read although an index, or model.safetensors, may name other weights."""
    first = _first_choice(folder, files)
    return None if first == INDEX or (first == _SINGLE and INDEX not in files) else first


def refuse_other_formats(name: str, folder: Path, files: Collection[str]) -> None:
    """For a checkpoint that lacks some of its files, because it is another kind of thing."""
    if ADAPTER in files:
        base = read_json(folder / ADAPTER).get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"{name} is a LoRA adapter, not a whole model; merge it into {base} with peft's "
            "`merge_and_unload()`, and serve the saved result"
        )


def _first_choice(folder: Path, files: Collection[str]) -> str:
    named = read_json(folder / "config.json").get("transformers_weights")
    own = [each for each in files if re.fullmatch(r"[^/]*\.safetensors", each)]
    is_whole = len(own) == 1 and not (re.search(r"\d-of-\d", own[0]) or ADAPTER in files)
    if GPTQ_SETTINGS in files and is_whole:
        named = named or own[0]  # AutoGPTQ names it after its bits and its groups.
    return Path(str(named)).name if named else _SINGLE if _SINGLE in files else INDEX


def _numbered_shards(name: str, files: Collection[str]) -> list[str]:
    """All that the names of those present imply: model-00002-of-00003 is one of three."""
    found = [match for each in sorted(files) if (match := _SHARD.fullmatch(each))]
    if not found:
        return []
    before, lowest, after, count = found[0].groups()
    if other := next((each for each in found if (each[1], each[3]) != (before, after)), None):
        raise CheckpointError(
            f"{name} has no {INDEX}, and shards of two sets ({found[0][0]} and {other[0]}); "
            "remove the older set"
        )
    start = min(1, int(lowest))  # A few tools count from zero.
    implied = (f"{before}{n:0{len(lowest)}}{after}" for n in range(start, start + int(count)))
    return sorted({*implied, *(each[0] for each in found)})


def _no_weights(name: str, files: Collection[str]) -> CheckpointError:
    if others := sorted(each for each in files if each.endswith(".safetensors")):
        return CheckpointError(
            f"{name} has {others[0]} but no {_SINGLE}; "
            "choose a checkpoint that transformers' `save_pretrained` wrote"
        )
    if any(re.fullmatch(r".*model.*\.bin|.*\.(pt|pth|ckpt)", each) for each in files):
        return CheckpointError(
            f"{name} has no {_SINGLE}, and pickled weights are never loaded; "
            "choose a checkpoint in safetensors format"
        )
    return CheckpointError(f"{name} has no weights, such as {_SINGLE}; copy or download it again")
