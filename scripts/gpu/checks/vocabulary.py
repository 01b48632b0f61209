"""A generated tokenizer. Every token is visible text, and a text shows which tokens made it."""

import json
import random
import re
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = "<|end|>"
_CHARACTERS = sorted(set(string.printable) - set("~\r\v\f"))  # The rest are words: ~000123.
_TOKEN = re.compile(rf"~\d{{6}}|{re.escape(_END)}|.", re.DOTALL)
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


class Vocabulary:
    def __init__(self, size: int) -> None:
        self.end = size - 1
        self.words = range(len(_CHARACTERS), self.end)
        texts = [*_CHARACTERS, *(f"~{id:06}" for id in self.words), _END]
        self.ids = {text: id for id, text in enumerate(texts)}

    def tokens_of(self, text: str) -> list[int]:
        return [self.ids[token] for token in _TOKEN.findall(text)]

    def prompt(self, length: int, seed: int | None = None) -> list[int]:
        return random.Random(seed).choices(self.words, k=length)

    def save(self, folder: Path) -> None:
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = {byte_level.pre_tokenize_str(text)[0][0]: id for text, id in self.ids.items()}
        tokenizer = Tokenizer(models.BPE(spelled, merges=[]))
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
        tokenizer.add_special_tokens([_END])
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END,
            "chat_template": _TEMPLATE,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
