"""Tiny checkpoints as GGUF, written by its makers' package, in the converter's layout."""

import json
import re
import struct
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.numpy import load_file, save_file

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ROUNDED = [Type[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")]
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val, vtype, add_vtype, **others):
        """It refuses an empty array, and our byte tokenizer has no merges."""
        if val == []:
            return struct.pack("<IIQ", vtype, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, **others)


def tokenizer_fields(tokenizer, pre="gpt-2", size=0):
    """Of a byte-level tokenizer, padded to `size`."""
    ids, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    kinds = {
        id: TokenType.CONTROL if t.special else TokenType.USER_DEFINED for id, t in added.items()
    }
    padding = range(len(ids), size)
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get) + [f"[PAD{id}]" for id in padding],
        "tokenizer.ggml.token_type": [
            int(kinds.get(id, TokenType.NORMAL)) for id in range(len(ids))
        ]
        + [int(TokenType.UNUSED)] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
    }


def convert(checkpoint, path, kind=Type.F32, fields=None, tensors=None, parts=1, rewrite=False):
    """`kind` is a type, or gives one for a tensor's name. None leaves a field or a tensor out.

    With `rewrite`, the checkpoint's own weights become those that the GGUF holds.
    """
    config = json.loads((checkpoint.folder / "config.json").read_text())
    config |= config["rope_parameters"]
    arch = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = _KEYS | (_SCALING_KEYS if config["rope_type"] in ("linear", "yarn") else {})
    own = {f"{arch}.{keys[key]}": value for key, value in config.items() if key in keys}
    own |= tokenizer_fields(checkpoint.tokenizer(), size=config["vocab_size"])
    own["tokenizer.chat_template"] = checkpoint.chat_templates().get("default")

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    weights, stored = load_file(checkpoint.folder / "model.safetensors"), {}
    for name in sorted(weights, key=lambda name: (len(name), name)):  # Experts are then in order.
        if layer := re.fullmatch(r"model\.layers\.(\d+).*input_linear\.weight", name):
            for matrix, half in zip(("gate", "up"), np.split(weights[name], 2, 1), strict=True):
                target = f"blk.{layer[1]}.ffn_{matrix}_exps.weight"
                own_kind = kind(target) if callable(kind) else kind
                stored[target] = encoded(half, own_kind), own_kind
                half[:] = gguf.dequantize(*stored[target])
            continue
        stacked = re.sub(r"experts\.\d+", "experts", name)
        stacked = re.sub(
            r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", stacked
        )
        target, weight = names.get_name(stacked, try_suffixes=(".weight", ".bias")), weights[name]
        order = np.arange(len(weight))
        if not arch.startswith("qwen") and re.search("[qk]_proj", name):
            order = order.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
        is_plain = weight.ndim == 1 or "gate_inp" in target
        own_kind = Type.F32 if is_plain else kind(target) if callable(kind) else kind
        data = encoded(weight[order], own_kind)
        weight[order] = gguf.dequantize(data, own_kind)
        if "experts" in name:
            data = np.concatenate([*stored.get(target, ())[:1], data[None]])
        stored[target] = data, own_kind
    if rewrite:
        save_file(weights, checkpoint.folder / "model.safetensors", {"format": "pt"})
    return write(path, arch, own | (fields or {}), stored | (tensors or {}), parts)


def write(path, arch, fields, tensors, parts=1):
    """Returns the first part."""
    tensors = {name: each for name, each in tensors.items() if each is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = _Writer(path, fields.get("general.architecture", arch), split_max_tensors=most)
    for key, value in fields.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.data_alignment = fields.get("general.alignment", writer.data_alignment)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def encoded(weight, kind):
    """The package cannot round to the other types, so those get random blocks."""
    if kind in ROUNDED:
        return gguf.quantize(weight, kind)
    blocks, count = _random_blocks(kind), weight.size // gguf.GGML_QUANT_SIZES[kind][0]
    seeded = np.random.default_rng(weight.view(np.uint32).sum())
    return seeded.choice(blocks, count).reshape(*weight.shape[:-1], -1)


@cache
def _random_blocks(kind):
    """Of random bytes, those whose weights are of a usual size and have no large mean."""
    shape = 8000, gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks, kind)
        spread, mean = weights.std(axis=1), abs(weights.mean(axis=1))
    return blocks[(spread > 0.01) & (spread < 0.1) & (mean < 2 * spread)]
