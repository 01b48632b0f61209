"""What the headers of a GGUF's parts say of its model. No weights are read."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, Keys, LlamaFileType

from ..config import CheckpointError, ModelConfig
from ..families import parse_native
from ..hf_config import HfConfig
from .architecture import ROPE_DIVISORS, hf_fields, places
from .header import Header, Metadata, ReadRange, TensorInfo, damaged, read_header
from .tensors import GgufWeights
from .tokenizer import GgufTokenizer

_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


@dataclass(frozen=True)
class GgufModel:
    config: ModelConfig
    hf_fields: dict[str, Any]  # As config.json would have them.
    sampling: dict[str, Any]  # As generation_config.json would.
    tokenizer: GgufTokenizer
    weights: GgufWeights


def read_model(parts: dict[str, ReadRange]) -> GgufModel:
    """`parts` are in order, each under the name that an error should give it."""
    headers = [read_header(name, read) for name, read in parts.items()]
    _check_parts(headers)
    metadata = headers[0].metadata
    tensors = {key: tensor for header in headers for key, tensor in header.tensors.items()}
    part_of = {key: number for number, header in enumerate(headers) for key in header.tensors}

    name, fields = metadata.name, hf_fields(metadata, tensors)
    config, tokenizer = parse_native(HfConfig.of(name, fields)), GgufTokenizer(metadata)
    kind = _quantization_name(metadata, tensors)
    weights = GgufWeights(kind, places(name, config, tensors), tensors, part_of)
    scaling = config.rope_scaling
    if divisors := tensors.get(ROPE_DIVISORS):
        read = list(parts.values())[part_of[ROPE_DIVISORS]]
        scaling = scaling | {"divisors": _rope_divisors(name, divisors, read, config.head_size)}
    config = replace(
        config,
        end_tokens=frozenset(id for id in tokenizer.end_tokens() if id < config.vocab_size),
        rope_scaling=scaling,
        quantization=weights if weights.is_quantized else None,
    )
    given = {key: metadata.get(source, float, None) for key, source in _SAMPLING.items()}
    sampling = {key: round(value, 6) for key, value in given.items() if value is not None}
    return GgufModel(config, fields, sampling, tokenizer, weights)


def _check_parts(headers: list[Header]) -> None:
    total = len({key for header in headers for key in header.tensors})
    for expected, metadata in enumerate(header.metadata for header in headers):
        number = metadata.get(Keys.Split.LLM_KV_SPLIT_NO, int, 0)
        count = metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, int, 0) or 1  # Merging leaves zero.
        if (number, count) != (expected, len(headers)):
            raise CheckpointError(
                f"{metadata.name} is part {number + 1} of {count}; keep the parts in one folder, "
                f"with names that end as in -{number + 1:05}-of-{count:05}.gguf"
            )
        if count > 1 and metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, int) != total:
            raise damaged(metadata.name, "its parts are not of one file")


def _quantization_name(metadata: Metadata, tensors: dict[str, TensorInfo]) -> str:
    """The mixture that the file names, such as Q4_K_M, or else the type of most of its bytes."""
    number = metadata.get(Keys.General.FILE_TYPE, int, None)
    for kind in LlamaFileType:
        if kind == number and "Q" in kind.name:
            return kind.name.removeprefix("MOSTLY_")
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.end - tensor.start
    return sizes.most_common(1)[0][0]


def _rope_divisors(name: str, tensor: TensorInfo, read: ReadRange, head_size: int) -> list[float]:
    if (tensor.type, tensor.shape) == (GGMLQuantizationType.F32, (head_size // 2,)):
        divisors = np.frombuffer(read(tensor.start, tensor.row_bytes)[0], "<f4")
        if (np.isfinite(divisors) & (divisors > 0)).all():
            return divisors.tolist()
    raise damaged(name, f"{ROPE_DIVISORS} is not {head_size // 2} positive numbers")
