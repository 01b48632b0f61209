"""From config.json and sentence-transformers' files to a pooled model, or a refusal."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from msgspec import MsgspecError, Struct, json

from ..config import CheckpointError, ModelConfig, read_json, read_text, refusal
from ..families import parse_native
from ..files import Checkpoint, find
from ..hf_config import HfConfig, NotNative
from ..quantization.methods import method_of
from .spec import Dense, EncoderSpec, Mode, Pooling, PoolingTask

_MODULES, _TRANSFORMER = "modules.json", "sentence_bert_config.json"
_SETTINGS = "config_sentence_transformers.json"
_FILES = _MODULES, _TRANSFORMER, _SETTINGS, "[0-9]_*/config.json"
_ENCODERS = {"bert": "bert", "roberta": "roberta", "xlm-roberta": "roberta", "camembert": "roberta"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}

Json = dict[str, Any]


class _Module(Struct):
    path: str
    type: str


def find_pooled(name: str, revision: str | None, task: PoolingTask) -> Checkpoint:
    found = find(name, revision, read=partial(_read_config, task), more_files=_FILES)
    if not found.config.pooling:
        raise CheckpointError(f"{name} is a GGUF, which cannot {task}; name its safetensors")
    return found


def _read_config(task: PoolingTask, name: str, folder: Path) -> ModelConfig:
    if not (raw := read_json(folder / "config.json")):
        raise CheckpointError(f"{name} has no config.json; name a Hugging Face checkpoint")
    if raw.get("auto_map"):  # It may attend otherwise than its family.
        raise refusal(name, "code of its own")
    config = _encoder(name, raw) if raw.get("model_type") in _ENCODERS else _decoder(name, raw)
    is_classifier = "ForSequenceClassification" in str(raw.get("architectures"))
    if is_classifier != (task == "rerank"):
        option = "--rerank-model" if is_classifier else "--embedding-model"
        kind = "a" if is_classifier else "no"
        raise CheckpointError(f"{name} has {kind} head that scores a pair; give it as {option}")
    own = HfConfig(name, read_json(folder / _TRANSFORMER), "")
    tokenizer = read_json(folder / "tokenizer_config.json")
    longest, ends_texts = tokenizer.get("model_max_length"), bool(tokenizer.get("add_eos_token"))
    longest = own.count("max_seq_length") or (longest if type(longest) is int else config.context)
    pooling = _classifier(name, raw, config) if is_classifier else _modules(name, folder, config)
    pooling = replace(
        pooling, lowercases=bool(own.fields.get("do_lower_case")), ends_texts=ends_texts
    )
    # It has no head, and a tied one is not looked for.
    return replace(config, pooling=pooling, context=min(config.context, longest), tied_head=True)


def _encoder(name: str, raw: Json) -> ModelConfig:
    hf, prefix = HfConfig.of(name, raw), _ENCODERS[raw["model_type"]]
    usual = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    for key, value in (usual | {"quantization_config": None}).items():
        if raw.get(key) not in (None, value):
            raise refusal(name, f"the {key} {str(raw[key])[:60]!r}")
    layers, hidden = hf.positive("num_hidden_layers"), hf.positive("hidden_size")
    heads, positions = hf.positive("num_attention_heads"), hf.positive("max_position_embeddings")
    first = 1 + hf.with_defaults(pad_token_id=1).count("pad_token_id") if prefix != "bert" else 0
    return ModelConfig(
        layers=layers,
        hidden_size=hidden,
        intermediate_size=hf.positive("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        vocab_size=hf.positive("vocab_size"),
        context=positions - first,
        norm_epsilon=hf.positive("layer_norm_eps", 1e-12, whole=False),
        family=raw["model_type"],
        nope_layers=tuple(range(layers)),
        encoder=EncoderSpec(prefix, positions, first, hf.positive("type_vocab_size", 2)),
    )


def _decoder(name: str, raw: Json) -> ModelConfig:
    try:
        config = replace(parse_native(name, raw), quantization=method_of(name, raw))
    except NotNative:
        raise refusal(name, f"the architecture {raw.get('model_type')!r}, for pooling") from None
    if config.state or config.short_context:
        raise refusal(name, "a recurrent state or LongRoPE, for pooling")
    if raw.get("use_bidirectional_attention") or raw.get("is_causal") is False:
        raise refusal(name, "a decoder that attends both ways")
    return config


def _classifier(name: str, raw: Json, config: ModelConfig) -> Pooling:
    if (labels := raw.get("num_labels") or len(raw.get("id2label") or "01")) != 1:
        raise CheckpointError(f"{name} gives {labels} scores for a pair; name a reranker with one")
    size = config.hidden_size
    if not config.encoder:
        return Pooling("lasttoken", (Dense("score", size, 1, has_bias=False),))
    is_bert = config.encoder.prefix == "bert"
    inner, last = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return Pooling("cls", (Dense(inner, size, size, has_tanh=True), Dense(last, size, 1)))


def _modules(name: str, folder: Path, config: ModelConfig) -> Pooling:
    """With no modules.json, an encoder's states are averaged, and a decoder's last is taken."""
    path, pooling = folder / _MODULES, Pooling("mean" if config.encoder else "lasttoken")
    try:
        modules = json.decode(read_text(path), type=list[_Module]) if path.exists() else []
    except (MsgspecError, OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path} ({error}); mend or replace it") from None
    settings = read_json(folder / _SETTINGS)
    if default := settings.get("default_prompt_name"):
        pooling = replace(pooling, prompt=str((settings.get("prompts") or {}).get(default) or ""))
    for module in modules:
        kind, own = module.type.rpartition(".")[2], read_json(folder / module.path / "config.json")
        if kind == "Pooling" and (own.get("include_prompt", True) or not pooling.prompt):
            pooling = replace(pooling, mode=_mode(name, own))
        elif kind == "Dense" and not pooling.normalizes:
            pooling = replace(pooling, layers=(*pooling.layers, _dense(name, module.path, own)))
        elif kind == "Normalize":
            pooling = replace(pooling, normalizes=True)
        elif kind != "Transformer" or module.path:
            raise refusal(name, f"the module {module.type!r} in {module.path!r}")
    return pooling


def _mode(name: str, fields: Json) -> Mode:
    flags = (key.removeprefix("pooling_mode_") for key in fields if fields[key] is True)
    modes = [_OLDER_MODES.get(flag, flag) for flag in flags if flag != "include_prompt"]
    given = fields.get("pooling_mode") or modes
    modes = given if isinstance(given, list) else [given]
    if known := [mode for mode in get_args(Mode) if [mode] == modes]:
        return known[0]
    raise refusal(name, f"the pooling {modes}")


def _dense(name: str, path: str, fields: Json) -> Dense:
    hf, activation = HfConfig(name, fields, ""), str(fields.get("activation_function", "Tanh"))
    if not activation.endswith(("Identity", "Tanh")):
        raise refusal(name, f"a dense module with {activation!r}")
    inputs, outputs = hf.positive("in_features"), hf.positive("out_features")
    has_bias, has_tanh = bool(fields.get("bias", True)), activation.endswith("Tanh")
    return Dense("linear", inputs, outputs, has_bias, has_tanh, f"{path}/model.safetensors")
