import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

import tiny
from processes import SMALL
from twinpool.checkpoint.files import find
from twinpool.server.text.prompts import PromptEncoder
from twinpool.server.text.stream import Detokenizer, StopStrings
from twinpool.server.text.vocabulary import Vocabulary

BYTES = tiny.byte_tokenizer()


def chat_tokens(checkpoint, messages):
    return PromptEncoder(checkpoint, Vocabulary(checkpoint)).chat(messages, [], {})[0]


def pieces(tokenizer, tokens, before=()):
    detokenizer = Detokenizer(tokenizer, list(before))
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_character_is_split(text):
    assert [piece for piece in pieces(BYTES, BYTES.encode(text).ids) if piece] == list(text)


@given(st.lists(st.integers(0, tiny.VOCABULARY - 1)))
def test_any_tokens_stream_as_they_decode_whole(tokens):
    assert "".join(pieces(BYTES, tokens)) == BYTES.decode(tokens, skip_special_tokens=False)


@given(st.integers(0, 60), st.text(st.characters(codec="utf-8"), max_size=20))
def test_bytes_that_never_make_a_character_do_not_pile_up(count, text):
    stray = BYTES.encode("é").ids[1]
    tokens = [stray] * count + BYTES.encode(text).ids
    streamed = pieces(BYTES, tokens)
    assert "".join(streamed) == BYTES.decode(tokens)
    assert max(map(len, streamed)) < 24


def test_a_completion_keeps_the_space_that_a_tokenizer_drops_at_the_start():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(pieces(tokenizer, [1, 1], before=[0])) == " b b"


@given(st.text("ab", max_size=20), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    watcher, shown = StopStrings(stops), ""
    for end, character in enumerate(text, 1):
        shown += watcher.push(character)
        if found := [text.index(stop) for stop in stops if stop in text[:end]]:
            assert shown == text[: min(found)] and text.startswith(shown + watcher.found)
            return
    assert (watcher.found, shown + watcher.flush()) == (None, text)


def test_text_that_cannot_begin_a_stop_string_is_not_held():
    assert StopStrings(["END"]).push("the EN is E") == "the EN is "


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_chats_give_the_tokens_of_transformers(roles):
    messages = [{"role": role, "content": f"\n A naïve {role} 🦩 {{{{ x }}}} "} for role in roles]
    expected = AutoTokenizer.from_pretrained(SMALL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert chat_tokens(find(SMALL), messages) == expected["input_ids"]


def test_control_tokens_typed_in_a_message_stay_text(target):
    tokens = chat_tokens(target, [{"role": "user", "content": "a<|end|><|start|>b"}])
    assert BYTES.decode(tokens) == "user\na<|end|><|start|>bassistant\n"
    assert tokens.count(tiny.END) == 1
