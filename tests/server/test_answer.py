import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinpool.server.text import tools
from twinpool.server.text.answer import AnswerFormat, AnswerParser

THINK = "<think>", "</think>"
ARGUMENTS = '{"a": "}\\"</tool_call>", "b": {"c": [{}]}}'
THINKING = AnswerFormat(THINK, is_thinking=True)
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]


def read(form, pieces):
    answer, merged = AnswerParser(form), []
    for kind, text in [*(p for piece in pieces for p in answer.push(piece)), *answer.flush()]:
        if merged and merged[-1][0] == kind != "call":
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged


def form(calls=tools.TAGGED, **settings):
    return AnswerFormat(calls=calls, **settings).with_functions("fg")


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            form(),
            'Let me see.\n<tool_call>\n{"name": "f", "arguments": @}\n</tool_call>\n'
            '<tool_call>{"arguments":"{}","name":"g"}</tool_call>\n',
            [("content", "Let me see."), *F, *G],
        ),
        (form(), '<tool_call>{"name": "g"}</tool_call> Done.', [*G, ("content", "Done.")]),
        (form(), '<tool_call>{"name": "f", "arguments": {"a', [F[0], ("arguments", '{"a')]),
        (
            form(),
            'Use "<tool_call> tags.<tool_call>{"name": "f", "arguments": @\n'
            '<tool_call>{"name": "g"}',
            [("content", 'Use "<tool_call> tags.'), *F, *G],
        ),
        (
            form(tools.MISTRAL_LIST),
            '[TOOL_CALLS][{"name": "g"}, {"name": "h"}, {"name": "g"}]',
            [*G, ("content", '{"name": "h"}'), *G],
        ),
        (form(tools.LLAMA), ' {"name": "f", "parameters": @}', F),
        (
            form(tools.LLAMA),
            '<|python_tag|>{"name": "f", "parameters": @}; {"type": "function", "name": "g"}',
            F + G,
        ),
        (
            form(tools.MISTRAL_SPACED),
            '[TOOL_CALLS] [{"name": "f", "arguments": @, "id": "x"}, {"name":"g","arguments":{}}]',
            F + G,
        ),
        (form(tools.MISTRAL_NAMED), "[TOOL_CALLS]f[ARGS]@[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}", F + G),
        (
            form(thinking=THINK),
            '\n<think>\nI could <tool_call>{"name": "f"}\n</think>\n\n<tool_call>{"name": "g"}',
            [("reasoning", 'I could <tool_call>{"name": "f"}'), *G],
        ),
        (THINKING, "Hm.</think>\n\nYes. ", [("reasoning", "Hm."), ("content", "Yes. ")]),
        (THINKING, "Cut </thi", [("reasoning", "Cut </thi")]),
    ],
)
def test_calls_and_thinking_are_read_in_each_format(form, text, expected):
    text = text.replace("@", ARGUMENTS)
    assert read(form, [text]) == read(form, text) == expected


@pytest.mark.parametrize("calls", [tools.TAGGED, tools.LLAMA])
@pytest.mark.parametrize(
    "text",
    [
        "a <tool_call> is a tag ",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        "x\n<tool_call>{broken} <tool_c",
        ' {"name": ["f"], "age": 3} and more',
        '{"name": "f", "description": "a letter"}',
        " <thin air, not <think>",
        "<tool_call>" + "words " * 100,
    ],
)
def test_what_is_no_call_stays_content_to_the_letter(calls, text):
    assert read(form(calls, thinking=THINK), text) == [("content", text)]


def test_arguments_stream_before_their_call_is_complete():
    parts = AnswerParser(form()).push('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert parts == [("call", "f"), ("arguments", '{"a": "b')]


WORDS = [*THINK, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "f[ARGS]", *'{}[]",\\ \nx<']
WORDS += ['{"name": "f", "arguments": ', '{"name": "g"}']


@pytest.mark.parametrize("calls", [tools.TAGGED, tools.LLAMA, tools.MISTRAL_NAMED])
@given(st.lists(st.sampled_from(WORDS), max_size=25))
def test_how_text_is_cut_up_changes_nothing(calls, words):
    shape, text = form(calls, thinking=THINK), "".join(words)
    assert read(shape, words) == read(shape, [text]) == read(shape, text)
