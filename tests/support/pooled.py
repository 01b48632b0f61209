"""Tiny models that embed or rerank, as sentence-transformers saves them."""

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

import tiny

CONTEXT = 96
TEXTS = [
    "A",
    "The sky is blue.",
    "Straße, 🦩 and\nmore",
    "Thirty-two tokens, to the byte",
    "x" * 90,
]
_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A </s>", "$A </s> $B </s>"),
}


def save_transformer(folder, family, kind=AutoModel, context=CONTEXT, **settings):
    tokenizer, (single, pair) = tiny.byte_tokenizer(["<s>", "</s>", "<pad>"]), _FRAMES[family]
    ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, ids)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_max_length=context,
        model_input_names=names,
    ).save_pretrained(folder)
    pad = tokenizer.token_to_id("<pad>")
    sizes = {"hidden_size": 96, "intermediate_size": 150, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": context + pad + 1}
    sizes |= {"num_key_value_heads": 1, "head_dim": 32} if family == "qwen3" else {}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "initializer_range": 0.1}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, pad_token_id=pad, **sizes | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.2 * torch.randn_like(parameter) * ("orm" in name or "bias" in name)
    model.save_pretrained(folder)
    return folder


def save_embedder(folder, family="bert", mode="mean", dense=False, context=CONTEXT, **settings):
    transformer = modules.Transformer(
        str(save_transformer(folder / "base", family, context=context))
    )
    layers = [transformer, modules.Pooling(96, mode)]
    layers += [modules.Dense(96, 40), modules.Normalize()] if dense else []
    SentenceTransformer(modules=layers, device="cpu", **settings).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def save_reranker(folder, family="bert", labels=1):
    return save_transformer(folder, family, AutoModelForSequenceClassification, num_labels=labels)
