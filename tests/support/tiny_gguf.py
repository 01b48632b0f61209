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
ARCHITECTURES |= {"gemma3_text": "gemma3", "gemma4_text": "gemma4"}
ARCHITECTURES |= {"glm4_moe": "glm4moe", "gpt_oss": "gpt-oss"}
_PERMUTED = "granite", "granitemoe", "llama", "smollm3"
ROUNDED = [Type[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")]
ROUNDED.append(Type.MXFP4)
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
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_TRAINED = "original_max_position_embeddings"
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
    rope = config["rope_parameters"]
    config |= rope.get("full_attention", rope)
    arch = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = _KEYS | (_SCALING_KEYS if config["rope_type"] in ("linear", "yarn") else {})
    own = {keys[key]: value for key, value in config.items() if key in keys}
    more, stored = _particulars(arch, config)
    own = {f"{arch}.{key}": value for key, value in (own | more).items()}
    own |= tokenizer_fields(checkpoint.tokenizer(), size=config["vocab_size"])
    own["tokenizer.chat_template"] = checkpoint.chat_templates().get("default")

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    weights = load_file(checkpoint.folder / "model.safetensors")
    for name in sorted(weights, key=lambda name: (len(name), name)):  # Experts are then in order.
        for target, weight in _targets(arch, names, name, weights[name]):
            order = np.arange(len(weight))
            if arch in _PERMUTED and re.search("[qk]_proj", name):
                order = order.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
            is_plain = weight.ndim == 1 or "gate_inp" in target or target.endswith("bias")
            own_kind = Type.F32 if is_plain else kind(target) if callable(kind) else kind
            shift = arch in ("gemma2", "gemma3") and name.endswith("norm.weight")
            data = encoded(np.ascontiguousarray(weight[order] + shift), own_kind)
            weight[order] = gguf.dequantize(data, own_kind) - shift
            if re.search(r"experts\.\d", name):
                data = np.concatenate([*stored.get(target, ())[:1], data[None]])
            stored[target] = data, own_kind
    if rewrite:
        save_file(weights, checkpoint.folder / "model.safetensors", {"format": "pt"})
    return write(path, arch, own | (fields or {}), stored | (tensors or {}), parts)


def _targets(arch, names, name, weight):
    """The file's names for a tensor or its parts, and views of those."""
    at = re.sub(r"model\.layers\.(\d+).*", r"blk.\1", name)
    if name.endswith("input_linear.weight"):
        halves = zip(("gate", "up"), np.split(weight, 2, 1), strict=True)
        return [(f"{at}.ffn_{matrix}_exps.weight", half) for matrix, half in halves]
    if arch == "gpt-oss" and ".experts." in name:
        suffix, rows = (
            ("bias", weight) if name.endswith("bias") else ("weight", weight.swapaxes(1, 2))
        )
        parts = {"gate": rows[:, ::2], "up": rows[:, 1::2]} if "gate_up" in name else {"down": rows}
        return [(f"{at}.ffn_{matrix}_exps.{suffix}", part) for matrix, part in parts.items()]
    if own := re.search(r"router\.(per_expert_)?scale", name):
        return [(f"{at}.{'ffn_down_exps' if own[1] else 'ffn_gate_inp'}.scale", weight)]
    if dense := re.search(r"mlp\.(gate|up|down)_proj\.", name):  # Some MoEs' maps lack these.
        return [(f"{at}.ffn_{dense[1]}.weight", weight)]
    name = re.sub(r"experts\.\d+", "experts", name).replace("correction_bias", "correction.bias")
    name = re.sub(r"model\.(.*)block_sparse_moe\.experts", r"\1feed_forward.experts", name)
    name += "" if name.endswith((".weight", ".bias")) else ".weight"
    target = names.get_name(name, try_suffixes=(".weight", ".bias"))
    return [(target, weight)]


def _particulars(arch, config):
    """The keys and the tensors that the converter works out for this architecture."""
    layers, head_size = config["num_hidden_layers"], config.get("head_dim")
    head_size = head_size or config["hidden_size"] // config["num_attention_heads"]
    keys, tensors = {"attention.value_length": head_size}, {}
    if arch in ("phi3", "glm4moe"):
        keys["rope.dimension_count"] = int(head_size * config["partial_rotary_factor"])
    if config["rope_type"] == "longrope":
        trained = keys["rope.scaling.original_context_length"] = config[_TRAINED]
        stretch = config["max_position_embeddings"] / trained
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(trained)))
        for x in "short", "long":
            tensors[f"rope_factors_{x}.weight"] = np.float32(config[f"{x}_factor"]), Type.F32
    if arch == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if arch == "glm4moe":
        keys |= {"expert_gating_func": 2, "expert_weights_norm": config["norm_topk_prob"]}
    if arch == "gemma3":
        keys["attention.sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
    if arch == "gemma4":
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        (*_, last), narrow = config["per_layer_config"].values(), config["intermediate_size"]
        wide = range(
            layers - config["num_kv_shared_layers"] * config["use_double_wide_mlp"], layers
        )
        kv_heads = [(config | ({} if s else last))["num_key_value_heads"] for s in slides]
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {key: last["head_dim"], f"{key}_swa": head_size}
        keys |= {"attention.sliding_window_pattern": slides, "attention.head_count_kv": kv_heads}
        keys |= {"feed_forward_length": [narrow * (1 + (n in wide)) for n in range(layers)]}
        keys["rope.freq_base_swa"] = 1e4
        turns = np.arange(last["head_dim"] // 2) < last["head_dim"] // 8
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32), Type.F32
    return keys, tensors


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
