import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinpool.server.text.answer import AnswerFormat, AnswerParser
from twinpool.server.text.tools import formats as tools
from twinpool.server.text.tools.arguments import write_arguments

THINK = tools.ThinkingFormat("<think>", "</think>")
ARGUMENTS = '{"a": "}\\"</tool_call>", "b": {"c": [{}]}}'
THINKING = AnswerFormat(THINK, is_thinking=True)
F, G = [("call", "f"), ("arguments", ARGUMENTS)], [("call", "g"), ("arguments", "{}")]
TYPES = {"s": "string", "n": "number", "b": "boolean", "o": "object", "maybe": ["string", "null"]}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TYPED = [
    ("call", "f"),
    ("arguments", '{"s": " 4\\n\\"<2>\\n", "n": 42, "b": true, "o": {"a": [1, "x"]}}'),
]


def read(form, pieces):
    answer, merged = AnswerParser(form), []
    for kind, text in [*(p for piece in pieces for p in answer.push(piece)), *answer.flush()]:
        if merged and merged[-1][0] == kind != "call":
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged


def form(calls=tools.HERMES, **settings):
    return AnswerFormat(calls=calls, **settings).with_functions({"f": SCHEMA, "g": {}})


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
        (
            form(tools.QWEN3_CODER),
            'So.\n\n<tool_call>\n<function=f>\n<parameter=s>\n 4\n"<2>\n\n</parameter>\n'
            "<parameter=n>\n42\n</parameter>\n<parameter=b>True</parameter>\n"
            '<parameter=o>\n{"a": [1, "x"]}\n</parameter>\n</function>\n</tool_call>\n'
            "<tool_call>\n<function=g>\n</function>\n</tool_call>",
            [("content", "So."), *TYPED, *G],
        ),
        (
            form(tools.QWEN3_CODER),
            "<tool_call><function=f><parameter=s>ab</parameter><param",
            [F[0], ("arguments", '{"s": "ab"')],
        ),
        (
            form(tools.QWEN3_CODER),
            'So.\n\n<function=f>\n<parameter=s>\n 4\n"<2>\n\n<parameter=n>\n42\n'
            '<parameter=b>\nTrue\n</parameter>\n<parameter=o>\n{"a": [1, "x"]}\n'
            "</function>\n</tool_call>\n<function=g>\n</function>",
            [("content", "So."), *TYPED, *G],
        ),
        (
            form(tools.QWEN3_CODER),
            "<function=f><parameter=s>\na\n<parameter=z>\n</function>\n</parameter></function>",
            [F[0], ("arguments", '{"s": "a\\n<parameter=z>\\n</function>"}')],
        ),
        (
            form(tools.QWEN3_CODER),
            "<function=f>\n<parameter=s>\n<parameter=n>\n4\n</function>\n"
            "<function=f>\n<parameter=s>\n</function>\n</tool_call>\n"
            "<function=f>\n<parameter=s>\nab\n</function>",
            [
                *(F[0], ("arguments", '{"s": "", "n": 4}')),
                *(F[0], ("arguments", '{"s": ""}')),
                *(F[0], ("arguments", '{"s": "ab"}')),
            ],
        ),
        (form(tools.QWEN3_CODER), "<function=g>\n</function>\ng> <b>", [*G, ("content", "g> <b>")]),
        (
            form(tools.QWEN3_CODER),
            "<function=g>\n</function>\n<tool_call>\n<function=z>\n</function>\n</tool_call>",
            [*G, ("content", "<tool_call>\n<function=z>\n</function>\n</tool_call>")],
        ),
        (
            form(tools.GEMMA4),
            '<|tool_call>call:f{s:localhost:80,a:b: <|"|>c<|"|>}',
            [F[0], ("arguments", '{"s": "localhost:80", "a:b": "c"}')],
        ),
        (
            form(tools.HARMONY),
            "<|channel|>commentary<|message|><|end|><|channel|>final<|message|>Two.",
            [("content", "Two.")],
        ),
        (
            form(tools.QWEN3_CODER).under_grammar(),
            "<function=f><parameter=s>\na\n<parameter=n>\n</parameter></function>",
            [F[0], ("arguments", '{"s": "a\\n<parameter=n>"}')],
        ),
        (
            form(tools.GEMMA4),
            '<|tool_call>call:g{o:{xml:lang:<|"|>en<|"|>,a:b:1},u:[http://x.y],t:12:30}',
            [
                G[0],
                (
                    "arguments",
                    '{"o": {"xml:lang": "en", "a:b": 1}, "u": ["http://x.y"], "t": "12:30"}',
                ),
            ],
        ),
        (
            form(tools.GLM45),
            '<tool_call>f\n<arg_key>s</arg_key>\n<arg_value> 4\n"<2>\n</arg_value>\n'
            "<arg_key>n</arg_key><arg_value>42</arg_value><arg_key>b</arg_key><arg_value>true"
            '</arg_value><arg_key>o</arg_key><arg_value>{"a": [1, "x"]}</arg_value></tool_call>'
            "<tool_call>g</tool_call><tool_call>f@</tool_call>",
            TYPED + G + F,
        ),
        (
            form(tools.GEMMA4, thinking=tools.ThinkingFormat("<|channel>thought", "<channel|>")),
            '<|channel>thought\nHm.\n<channel|><|tool_call>call:f{s:<|"|> 4\n"<2>\n<|"|>,n:42,'
            "b:true,"
            'o:{a:[1,<|"|>x<|"|>]}}<tool_call|><|tool_call>call:g{}<tool_call|>'
            "<|tool_call>call:f@<tool_call|>",
            [("reasoning", "Hm."), *TYPED, *G, *F],
        ),
        (
            form(tools.DEEPSEEK_V3),
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n@\n```"
            "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```"
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            F + G,
        ),
        (
            form(tools.DEEPSEEK_V32),
            '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="g">\n'
            '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>\n'
            '<｜DSML｜parameter name="b" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
            '<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
            [G[0], ("arguments", '{"a": "1", "b": 1}'), *G],
        ),
        (form(tools.GRANITE), '<tool_call>[{"arguments": {}, "name": "g"}]</tool_call>', G),
        (form(tools.GRANITE), '[{"name": "f", "arguments": @}]', F),
        (form(tools.GRANITE), '[{"name": "h"}]', [("content", '[{"name": "h"}]')]),
        (form(tools.GRANITE), '{"name": "f", "arguments": @}', F),
        (form(tools.MISTRAL_LIST), "[TOOL_CALLS]f[ARGS]@", F),
        (
            form(tools.MISTRAL_NAMED),
            '[TOOL_CALLS][{"name": "f", "arguments": @}, {"name": "g"}]',
            F + G,
        ),
        (form(), '<tool_call>{"name": "g"}\n</tool_', G),
        (form(tools.PHI4), '<|tool_call|>[{"name": "f", "arguments": @}]<|/tool_call|>', F),
        (
            form(thinking=THINK._replace(then="<response>", end="</response>")),
            "<think>Hm.</think><response>Yes.</response>",
            [("reasoning", "Hm."), ("content", "Yes.")],
        ),
        (
            form(tools.HARMONY, thinking=tools.HARMONY_THINKING),
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            "<|constrain|>json<|message|>@",
            [("reasoning", "Hm."), ("content", "Wait."), *F],
        ),
        (form(tools.HARMONY), " to=functions.g<|channel|>commentary json<|message|>{}", G),
        (form(tools.HARMONY), "<|channel|>final<|message|>Yes. ", [("content", "Yes. ")]),
        (
            form(tools.HARMONY),
            "<|channel|>commentary<|message|>One.<|end|><|channel|>final<|message|>Two.",
            [("content", "One.\n\nTwo.")],
        ),
        (form(tools.HARMONY), "<|channel|>fin", []),
        (form(tools.HARMONY, continues=True), " and so on", [("content", " and so on")]),
        (THINKING, "Hm.</think>\n\nYes. ", [("reasoning", "Hm."), ("content", "Yes. ")]),
        (THINKING, "Cut </thi", [("reasoning", "Cut </thi")]),
    ],
)
def test_calls_and_thinking_are_read_in_each_format(form, text, expected):
    text = text.replace("@", ARGUMENTS)
    assert read(form, [text]) == read(form, text) == expected


@pytest.mark.parametrize("calls", [tools.HERMES, tools.LLAMA, tools.QWEN3_CODER, tools.GLM47])
@pytest.mark.parametrize(
    "text",
    [
        "a <tool_call> is a tag ",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        "x\n<tool_call>{broken} <tool_c",
        ' {"name": ["f"], "age": 3} and more',
        '{"name": "f", "description": "a letter"}',
        "<function=unknown>\n</function>, or <function=f> alone",
        "<tool_call>f is how I would call it.",
        " <thin air, not <think>",
        "<tool_call>" + "words " * 100,
    ],
)
def test_what_is_no_call_stays_content_to_the_letter(calls, text):
    assert read(form(calls, thinking=THINK), text) == [("content", text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 42", 42),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "42", "42"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": "string", "pattern": "[0-9]+"}, "42", "42"),
        ({"type": "string", "pattern": "[0-9]+"}, '"42"', "42"),
        ({"type": ["string", "number"]}, "42", 42),
        ({"oneOf": [{"type": "string"}]}, "42", "42"),
        ({"type": "string", "enum": list(map(str, range(5000)))}, "42", "42"),
        ({"type": "array"}, '["</arg_value>", "\\""]', ["</arg_value>", '"']),
        ({}, '[an "odd one', '[an "odd one'),
        ({}, "[1]", [1]),
        ({}, "a b", "a b"),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_gives(schema, text, value):
    definitions = {"digit": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}}
    functions = {"f": {"properties": {"a": schema}, "$defs": definitions}}
    shape = AnswerFormat(calls=tools.GLM47, functions=functions)
    _, (_, arguments) = read(
        shape, f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    )
    assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize("calls", [tools.QWEN3_CODER, tools.GLM45, tools.GLM47])
@pytest.mark.parametrize("value", ['27"', '"hi', '["a'])
@pytest.mark.parametrize("other", ["z", 'y"z'])
def test_an_unmatched_quote_does_not_swallow_the_next_argument(calls, value, other):
    arguments = {"a": value, "b": other}
    text = calls.trigger + calls.head % "g" + write_arguments(calls.syntax, arguments) + calls.tail
    assert (
        read(form(calls), text)
        == read(form(calls), [text])
        == [G[0], ("arguments", json.dumps(arguments))]
    )


def test_a_bare_string_streams_before_it_is_closed():
    parts = AnswerParser(form(tools.QWEN3_CODER)).push(
        "<tool_call><function=f><parameter=s>\nab\n</"
    )
    assert parts == [("call", "f"), ("arguments", '{"s": "ab')]


def test_arguments_stream_before_their_call_is_complete():
    parts = AnswerParser(form()).push('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert parts == [("call", "f"), ("arguments", '{"a": "b')]


FORMATS = {name: each for name, each in vars(tools).items() if isinstance(each, tools.CallFormat)}
WORDS = [*THINK[:2], *'{}[]",:\\ \nx<', '{"name": "g"}', "<|end|>", "<|message|>"]


@pytest.mark.parametrize("calls", FORMATS.values(), ids=FORMATS)
@given(st.data())
@settings(max_examples=40)
def test_how_text_is_cut_up_changes_nothing(calls, data):
    own = [text.replace("%s", "f") for text in (*calls.texts, calls.trigger + calls.head) if text]
    words = data.draw(st.lists(st.sampled_from(own) | st.sampled_from(WORDS), max_size=25))
    shape, text = form(calls, thinking=THINK), "".join(words)
    assert read(shape, words) == read(shape, [text]) == read(shape, text)
