"""Tiny random checkpoints, saved by transformers, and ways to run them."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from twinpool.engine.backends.base import Capacity, Slice
from twinpool.engine.loader import Processor, load_backend, storage_for
from twinpool.engine.quantization.recipe import QUANTIZED
from twinpool.kernels.native import best_isa, cpu

CONTROLS = ["<|start|>", "<|end|>"]
VOCABULARY = 256 + len(CONTROLS)
END = VOCABULARY - 1
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
GRANITE = {"family": "granite", "attention_multiplier": 0.09, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 1.7, "rms_norm_eps": 0.01}


def byte_tokenizer(controls=(), added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROLS, *controls])
    tokenizer.add_tokens(list(added))
    return tokenizer


def save_model(
    folder,
    seed=0,
    blur=0.0,
    shard="1GB",
    tokenizer=None,
    template=TEMPLATE,
    family="llama",
    **settings,
):
    """No size is a multiple of a kernel's tile. `blur` makes a drafter that is often right.

    It has no end token, so that its answers reach their limit, unless `eos_token_id` gives one.
    """
    tokenizer = tokenizer or byte_tokenizer()
    config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 100,
        "intermediate_size": 150,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 48,
        "max_position_embeddings": 256,
        "initializer_range": 0.12,
    }
    config = {name: value for name, value in (config | settings).items() if value is not None}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **tokens | config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.2 if "norm" in name or "bias" in name else 0
            parameter += torch.randn_like(parameter) * spread + torch.randn_like(parameter) * blur
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_settings = {"chat_template": template}
    if settings.get("eos_token_id") == END:
        tokenizer_settings["eos_token"] = "<|end|>"
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings))
    return folder


def expected_logits(checkpoint, tokens):
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    if checkpoint.config.experts > 1:  # Its usual way takes only sizes that 16 divides.
        settings["experts_implementation"] = "eager"
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, **settings)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def processor(threads=1, isa=None):
    return Processor(isa or best_isa(), cpu.Team([(-1, -1)] * threads), threads)


def backend(checkpoint, precision="int8", threads=1, isa=None, block_tokens=None, kv=None):
    own = processor(threads, isa)
    storage = storage_for(checkpoint, own, precision, block_tokens, kv)
    assert precision not in QUANTIZED or storage.kernels == own.isa, "the kernels failed a trial"
    return load_backend(checkpoint, storage, Capacity(256, 256, 256), 32, own)


def logits_in_chunks(backend, tokens, chunk, blocks=tuple(range(8))):
    parts = [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    return np.vstack(
        [
            np.array(backend.run([Slice(start, part, len(part), list(blocks))]))
            for start, part in parts
        ]
    )


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()
