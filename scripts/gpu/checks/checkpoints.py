"""Random checkpoints, each written when it is first needed."""

import json
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from threading import Lock

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from twinpool.checkpoint.files import find
from twinpool.checkpoint.weights import INDEX

from .scales import Json, Scale
from .vocabulary import Vocabulary

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# While transformers builds a model, it changes torch's defaults for all threads.
TRANSFORMERS_LOCK = Lock()
NOT_NATIVE = "cohere2"

_SHARDS, _WRITERS = 16, 4
_QUERY_SCALE = 2  # Or attention would be so even that a wrong key or position changed little.
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_GRANITE = {
    "attention_multiplier": 0.06,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.2,
}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}
_LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
_LATENT |= _EXPERTS | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
_LATENT |= {"first_k_dense_replace": 1}
_HYBRID = {"head_dim": 256, "full_attention_interval": 2}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"num_experts": 16}
# What sets a family apart. One that is not listed has transformers' defaults.
_FAMILIES: dict[str, Json] = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "gemma2": {"head_dim": 256, "sliding_window": 100, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 256, "sliding_window": 100, "sliding_window_pattern": 2},
    "gemma4_text": {"head_dim": 256, "sliding_window": 100, "hidden_size_per_layer_input": 0},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 16},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 100},
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "llama": {"rope_parameters": _LLAMA_3_ROPE},
    "mistral": {"sliding_window": 100},
    "mixtral": {"num_local_experts": 8},
    "qwen2": {"num_attention_heads": 14},  # Seven to a KV head, as in Qwen2.5 7B.
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _EXPERTS | {"num_experts": 16},
    "qwen3_next": _HYBRID_EXPERTS,
    "smollm3": {"no_rope_layer_interval": 2},
    NOT_NATIVE: {"sliding_window": 100, "sliding_window_pattern": 2},
}


class Checkpoints:
    """Their names are `large`, `wide`, `drafter`, and each family's `model_type`."""

    def __init__(self, root: Path, scale: Scale, device: torch.device) -> None:
        self.vocabulary = Vocabulary(scale.vocab_size)
        self._root, self._scale, self._device = root, scale, device
        self._locks: defaultdict[str, Lock] = defaultdict(Lock)

    def folder(self, name: str) -> Path:
        folder = self._once(name, lambda partial: self._write(name, partial))
        if name == "large":
            _ = find(str(folder)).identity  # It hashes the weights once, for every server.
        return folder

    def load(self, name: str, **settings: str) -> PreTrainedModel:
        """In transformers, with no kernels from the hub."""
        folder = self.folder(name)
        with TRANSFORMERS_LOCK:
            model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.bfloat16, use_kernels=False, **settings
            )
        return model.to(self._device)

    def _once(self, name: str, write: Callable[[Path], None]) -> Path:
        folder, partial = self._root / name, self._root / f"{name}.partial"
        with self._locks[name]:
            if not folder.exists():
                partial.mkdir(parents=True, exist_ok=True)
                write(partial)
                partial.rename(folder)
        return folder

    def _fields(self, name: str) -> Json:
        large, small = self._scale.large, self._scale.small
        llama = {"model_type": "llama"} | _FAMILIES["llama"]
        variants = {
            "large": large | llama,
            # It runs the large model's kernels, so those are judged and compiled before any timing.
            "wide": large | llama | {"num_hidden_layers": 2, "tie_word_embeddings": True},
            # The weights of `llama` with other positions: some of its drafts hold, and some do not.
            "drafter": small | llama | {"rope_parameters": _LLAMA_3_ROPE | {"rope_theta": 4.8e5}},
        }
        return {
            "vocab_size": self._scale.vocab_size,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "pad_token_id": None,
            "eos_token_id": self.vocabulary.end,
        } | variants.get(name, small | {"model_type": name} | _FAMILIES.get(name, {}))

    def _write(self, name: str, folder: Path) -> None:
        shutil.copytree(self._once("tokenizer", self.vocabulary.save), folder, dirs_exist_ok=True)
        with TRANSFORMERS_LOCK, torch.device("meta"):
            config = AutoConfig.for_model(**deepcopy(self._fields(name)))
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if name in ("large", "wide"):
            self._write_shards(model, folder)
        else:  # transformers alone knows under which names a family stores its experts.
            tensors = {key: self._draw(model, key) for key, _ in model.named_parameters()}
            buffers = {
                k: torch.ones(v.shape) for k, v in model.state_dict().items() if k not in tensors
            }
            model.load_state_dict(tensors | buffers, assign=True)
            with TRANSFORMERS_LOCK:
                model.save_pretrained(folder)

    def _write_shards(self, model: PreTrainedModel, folder: Path) -> None:
        keys = [key for key, _ in model.named_parameters()]
        shards = {
            f"model-{index + 1:05}-of-{_SHARDS:05}.safetensors": keys[index::_SHARDS]
            for index in range(_SHARDS)
        }

        def write(file: str) -> None:
            tensors = {key: self._draw(model, key) for key in shards[file]}
            save_file(tensors, folder / file, metadata={"format": "pt"})

        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(write, shards))
        files = {key: file for file, held in shards.items() for key in held}
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)

    def _draw(self, model: PreTrainedModel, key: str) -> torch.Tensor:
        """Scaled so that each product's outputs, and so the logits, have a spread of about 1."""
        shape = model.get_parameter(key).shape
        seeded = torch.Generator(self._device).manual_seed(zlib.crc32(key.encode()))
        tensor = torch.randn(shape, generator=seeded, device=self._device, dtype=torch.bfloat16)
        tensor *= shape[-1] ** -0.5 if len(shape) > 1 else 0.2
        kind = model.config.model_type
        adds_one = kind.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
        if "norm" in key and (not adds_one or "linear_attn" in key):
            tensor += 1
        if key.endswith("A_log"):  # A state must last, or its faults would not show.
            tensor -= 4
        if key.endswith(("q_proj.weight", "q_norm.weight")):
            tensor *= 0.1 if kind == "gemma4_text" else _QUERY_SCALE  # It does not scale scores.
        return tensor.cpu()
