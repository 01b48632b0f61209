"""What other servers' clients send, and what agents send back."""

import json
import re
from dataclasses import replace

import pytest
from served import ASKED, CITIES, CITY, Served
from transformers import AutoTokenizer

import templates
from processes import SMALL
from twinpool.checkpoint.files import find
from twinpool.server.api.completions import CompletionBody
from twinpool.server.api.history import store
from twinpool.server.api.responses import ResponseBody
from twinpool.server.errors import ApiError

CONTEXT = 2048
THANKS = {"role": "user", "content": "Thanks."}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTE = "[Content of type image_url is left out here: it cannot be read.]"
CALL = {"id": "c1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
CALLED = {"role": "assistant", "tool_calls": [CALL]}
LOOKAHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return templates.model_of("qwen", tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "t.jinja"
    shown = "{{ m.reasoning_content }}|{{ m.content }}"
    template.write_text(templates.QWEN.replace("{{ m.content }}", shown))
    return Served(model, str(template))


def answer(served, **fields):
    return served.chat(seed=0, enable_thinking=False, **fields)["message"]["content"]


def refusal(served, **fields):
    with pytest.raises(ApiError) as raised:
        served.to_request(**fields)
    assert raised.value.status == 400
    return raised.value


def completion(served, **fields):
    return served.to_request(CompletionBody, **fields)[1].prompts[0]


@pytest.mark.parametrize("limit", [-1, CONTEXT, 10**12])
def test_a_limit_past_the_context_is_no_limit(served, limit):
    bodies = [
        {"max_tokens": limit, "min_tokens": 5},
        {"n_predict": limit},
        {"kind": CompletionBody, "prompt": "Hi", "max_tokens": limit},
        {"kind": ResponseBody, "input": "Hi", "max_output_tokens": limit},
    ]
    assert {served.to_request(**body)[1].prompts[0].limit for body in bodies} == {CONTEXT}


def test_a_limit_that_does_not_fit_beside_the_prompt_is_refused_or_clamped(served, monkeypatch):
    assert refusal(served, max_tokens=CONTEXT - 1).code == "context_length_exceeded"
    clamping = replace(served.preprocessor, clamps_max_tokens=True)
    monkeypatch.setattr(served, "preprocessor", clamping)
    assert completion(served, prompt="Hi", max_tokens=CONTEXT - 1).limit == CONTEXT
    assert completion(served, prompt="Hi", max_tokens=5).limit == 7
    too_long = refusal(served, kind=CompletionBody, prompt="a" * CONTEXT)
    assert too_long.code == "context_length_exceeded"


def test_a_truncated_prompt_keeps_its_end(served):
    text = "a" * 100_000 + "xyz"
    assert completion(served, prompt=text, truncate_prompt_tokens=4, echo=True).echo == "axyz"
    most = completion(served, prompt=text, truncate_prompt_tokens=-1, max_tokens=48)
    assert (len(most.tokens), most.limit) == (2000, CONTEXT)
    messages = [{"role": "user", "content": text}]
    prompt = served.prompt(messages=messages, truncate_prompt_tokens=15)
    assert prompt == "xyz<|end|><|start|>assistant\n"


@pytest.mark.parametrize("content", ["1, 2,", "1, 2, ", ""])
@pytest.mark.parametrize("option", [{"continue_final_message": True}, {}])
def test_a_chat_ends_as_it_does_in_transformers(content, option):
    messages = [*ASKED, {"role": "assistant", "content": content}]
    option = option | {"add_generation_prompt": False}
    expected = AutoTokenizer.from_pretrained(SMALL).apply_chat_template(messages, **option)
    request = Served(find(SMALL)).to_request(messages=messages, **option)[1]
    assert request.prompts[0].tokens == expected["input_ids"]


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>Two and", ("two.", "4")), ("<think>a</think>It is", (None, "two.</think>4"))],
)
def test_a_continued_answer_goes_on_in_the_part_where_it_stopped(served, begun, expected):
    messages = [*ASKED, {"role": "assistant", "content": begun}]
    reply = served.reply_to("two.</think>4", messages=messages, continue_final_message=True)
    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == expected


def test_a_chat_cannot_both_go_on_and_start_an_answer(served):
    assert "both" in str(refusal(served, continue_final_message=True, add_generation_prompt=True))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "ab; c"),
        ({"skip_special_tokens": False}, "a<|start|>b; c"),
        ({"stop": "<|start|>"}, "a"),
        ({"stop": "<|start|>b"}, "a"),
        ({"stop": "; ", "include_stop_str_in_output": True}, "ab; "),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, None),
    ],
)
def test_special_tokens_and_stop_strings_are_shown_as_asked(served, fields, text):
    script = "a<|start|>b; c<|end|>"
    reply = served.reply_to(script, "stop", kind=CompletionBody, prompt="Hi", **fields)
    assert reply["choices"][0]["text"] == (text or script)


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"enable_thinking": False, "reasoning": {"effort": "low"}},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": False},
        {"think": False},
    ],
)
def test_thinking_is_turned_off_in_any_spelling(served, off):
    assert served.prompt(**off) == served.prompt(reasoning_effort="none") != served.prompt()


def test_an_effort_is_given_in_any_spelling(served):
    spellings = {"reasoning": {"effort": "high"}}, {"reasoning": "high"}, {"think": "high"}
    assert all(served.prompt(**each).endswith("<think>\n") for each in spellings)


def test_hints_and_idle_samplers_are_taken_and_unknown_parameters_named(served):
    hints = {"keep_alive": "5m", "cache_prompt": True, "mirostat": 0, "use_beam_search": False}
    assert served.prompt(**hints, echo=False) == served.prompt()
    for name in "mirostat", "keep_alife":
        assert refusal(served, **{name: 2}).param == name


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": CITY}},
        {"structured_outputs": {"json": json.dumps(CITY), "regex": None}},
        {"guided_json": CITY, "response_format": {"type": "json_object"}},
        {"json_schema": CITY},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"response_format": {"type": "json_schema", "schema": CITY}},
        {"response_format": {"json_schema": {"name": "c", "schema": CITY}}},
        {"response_format": {"type": "json_schema", "json_schema": CITY}},
        {"response_format": {"schema": CITY}},
    ],
)
def test_a_schema_is_enforced_wherever_clients_put_it(served, fields):
    assert json.loads(answer(served, **fields)) in CITIES


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ['a "b"', "a", "é/\\d\n"], r'a "b"|a|é/\\d\n'),
        ("regex", r"^\d{2}/[a-c]{3}$", r"[0-9]{2}/[a-c]{3}"),
        ("grammar", 'root ::= "(" item ")"\nitem ::= [x-z] | "{" item "}"', r"\(\{*[x-z]\}*\)"),
        ("grammar", 'start: "n=" N\nN: /[1-3]/', "n=[1-3]"),
    ],
)
def test_a_choice_a_regex_and_a_grammar_are_enforced(served, kind, value, pattern):
    for fields in {"structured_outputs": {kind: value}}, {f"guided_{kind}": value}:
        assert re.fullmatch(pattern, answer(served, **fields))


@pytest.mark.parametrize(
    ("grammar", "sentence"),
    [
        ('root ::= name " is " [0-9]\nname ::= [A-Za-z ]+ # Its "start"', "Bob is 4"),
        ('root ::= word "s!"\nword ::= [a-z/]+', "cats!"),
        ('root ::= ("a" | "ab") "bc" | "start"', "abc"),
        (r'root ::= "\u00e9\\u00e9" [\u00c0-\u00ff]', "é\\u00e9ñ"),
        ('root ::= "(" root ")" | "x"', "((x))"),
        ('root ::= "(" root ")" | name " is " [0-9]\nname ::= [A-Za-z ]+', "(Bob is 4)"),
        ('root ::= "[" _list "]"\n_list ::= ("a" | "ab") "bc" _list?', "[abcabbc]"),
        (r'root ::= "\"é\\" root | "\x41\u00f1\n" "" "😀"', '"é\\Añ\n😀'),
        (r'root ::= [^\u0000-\u001f] "\u0041\U0001F600\[" [\[\]]', "xA😀[]"),
        ('root ::= start . [a&&b~~[]+ "&."\nstart ::= "a" # "', "a\n&~[&."),
    ],
)
def test_gbnf_accepts_the_sentences_that_it_describes(served, grammar, sentence):
    choice = served.chat(sentence, grammar=grammar, enable_thinking=False)
    assert (choice["message"]["content"], choice["finish_reason"]) == (sentence, "stop")


def test_a_regex_begins_after_the_thinking(served):
    message = served.chat("<think>No.</think>", guided_regex="[ab]{3}")["message"]
    assert message["reasoning_content"] == "No." and re.fullmatch("[ab]{3}", message["content"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": CITY}, "type"),
        ({"response_format": {"properties": {}}}, "'properties'"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"response_format": {"type": "text", "schema": CITY}}, "not text"),
        ({"kind": ResponseBody, "input": "Hi", "text": {"schema": CITY}}, "text.format"),
        ({"response_format": {"json_schema": {"name": "c", "parameters": CITY}}}, "'parameters'"),
        ({"response_format": {"type": "json_object", "jsonSchema": CITY}}, "'jsonSchema'"),
        ({"response_format": {"type": "text", "regex": "a+"}}, "'regex'"),
        ({"response_format": {"name": "c", "strict": True}}, "type is missing"),
        ({"guided_json": {"name": "c", "schema": CITY}}, "'schema'"),
        ({"prompt_logprobs": 20, "n": 128, "messages": ASKED * 50}, "1000000 prompt logprobs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "more than one"),
        ({"guided_regex": "(?!a)"}, "look-around"),
        ({"guided_json": "{"}, "guided_json"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 50_000}, "grammar cannot be enforced"),
    ],
)
def test_a_malformed_format_is_refused(served, fields, named):
    assert named in str(refusal(served, **fields))


@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        (LOOKAHEAD, "pattern"),
        ({"$ref": "#/components/slug"}, "pattern"),
        ({"allOf": [LOOKAHEAD, True]}, "pattern"),
        ({"anyOf": [LOOKAHEAD, LOOKAHEAD | {"pattern": r"(a)\1"}]}, "pattern"),
        ({"type": "string", "maxLength": 3, "$ref": "other.json"}, "$ref"),
        ({"type": "string", "maxLength": 3, "minLength": 9}, "minLength"),
    ],
)
def test_a_lenient_schema_loses_only_what_cannot_be_enforced(served, odd, keyword):
    properties = {"odd": odd, "code": {"type": "string", "pattern": "^[0-9]{4}$"}}
    schema = {"type": "object", "properties": properties, "required": ["odd", "code"]}
    schema |= {"additionalProperties": False}
    schema |= {"components": {"slug": LOOKAHEAD}} if "#" in odd.get("$ref", "") else {}
    as_tool = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    as_tool |= {"parallel_tool_calls": False, "enable_thinking": False}
    (call,) = served.chat(seed=0, **as_tool)["message"]["tool_calls"]
    for text in answer(served, guided_json=schema), call["function"]["arguments"]:
        value = json.loads(text)
        assert len(value["odd"]) <= 3 and re.fullmatch("[0-9]{4}", value["code"])
    (warning,) = served.to_request(**as_tool)[1].warnings
    assert warning.endswith(f": {keyword}.")
    strict = {"json_schema": {"schema": schema, "strict": True}}
    assert refusal(served, response_format=strict).code == "invalid_json_schema"


def test_a_property_that_is_no_schema_may_be_anything(served):
    schema = {"properties": {"a": "string", "b": {"const": 1}}, "required": ["a", "b"]}
    choice = served.chat('{"a": 2, "b": 1}', guided_json=schema, enable_thinking=False)
    assert choice["finish_reason"] == "stop"
    assert served.to_request(guided_json=schema)[1].warnings[0].endswith(": properties.")


def test_llama_cpps_repeat_penalty_is_the_repetition_penalty(served):
    sampling = served.to_request(repeat_penalty=1.1, guided_whitespace_pattern=" ")[1].sampling
    assert sampling.repetition_penalty == 1.1


def test_a_dropped_pattern_of_names_forbids_no_name(served):
    schema = {"patternProperties": {"^(?!_)": {"type": "integer"}}, "additionalProperties": False}
    choice = served.chat('{"a": 1}', guided_json=schema, enable_thinking=False)
    assert choice["finish_reason"] == "stop"


def test_hundreds_of_lookaheads_are_dropped_within_the_limit(served):
    properties = {f"p{i}": {"type": "string", "pattern": f"^(?!{i})"} for i in range(200)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    assert "p199" in served.to_request(guided_json=schema)[1].sampling.grammar


@pytest.mark.parametrize(
    "turn",
    [
        {"content": ["4"], "reasoning": "Add.", "function_call": "auto"},
        {"role": "model", "content": {"text": "4"}, "reasoning": "Add."},
        {"content": "4", "reasoning": "Add."},
        {"content": "4", "reasoning_details": [{"type": "reasoning.text", "text": "Add."}]},
        {"content": "4", "thinking": "Add.", "reasoning": {"id": "r1"}},
        {"content": [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]},
        {"content": [{"type": "reasoning", "text": "Add."}, {"type": "text", "text": "4"}]},
        {
            "content": [
                {"type": "redacted_thinking", "data": "AAAA"},
                {"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]},
                {"type": "text", "text": "4"},
            ]
        },
    ],
)
def test_thinking_comes_back_in_any_spelling(served, turn):
    turns = [*ASKED, {"role": "assistant"} | turn, THANKS]
    for prompt in served.prompt(messages=turns), served.prompt(kind=ResponseBody, input=turns):
        assert "assistant\nAdd.|4<|end|>" in prompt


def test_every_reasoning_item_of_an_answer_is_kept(served):
    thoughts = [{"type": "reasoning", "summary": text} for text in ("One.", "Two.", "")]
    assert "One.\nTwo.|" in served.prompt(kind=ResponseBody, input=[*ASKED, *thoughts, THANKS])


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({}, ""),
        ({"content": None}, ""),
        ({"content": {"hour": 12}}, '{"hour": 12}'),
        ({"content": [1, 2]}, "[1, 2]"),
        ({"content": []}, ""),
        ({"content": [{"type": "file", "name": "a"}]}, '[{"type": "file", "name": "a"}]'),
        ({"content": {"content": [PICTURE]}}, f'{{"content": ["{NOTE}"]}}'),
        (
            {"content": {"blob": "QUFB" * 999}},
            f'{{"blob": "{NOTE}"}}'.replace("image_url", "base64"),
        ),
        ({"role": "function", "content": "noon"}, "noon"),
        ({"role": "ipython", "tool_call_id": 1, "content": "noon"}, "noon"),
    ],
)
def test_a_tools_result_may_be_anything(served, result, shown):
    messages = [*ASKED, CALLED, {"role": "tool", "tool_call_id": "c1"} | result]
    assert f"tool\n|{shown}<|end|>" in served.prompt(messages=messages)
    item = {"type": "function_call_output", "call_id": "c1", "output": result.get("content")}
    assert f"tool\n|{shown}<|end|>" in served.prompt(kind=ResponseBody, input=[*ASKED, item])


@pytest.mark.parametrize(
    "turn",
    [
        {"function_call": {"name": "clock", "arguments": []}},
        {"tool_calls": [{"id": 7, "name": "clock", "args": {}}]},
        {"tool_calls": [{"id": "c1", "type": "custom", "custom": {"name": "clock", "input": "x"}}]},
    ],
)
def test_other_kinds_of_call_reach_the_model(served, turn):
    turns = [*ASKED, {"role": "assistant"} | turn, THANKS]
    for prompt in served.prompt(messages=turns), served.prompt(kind=ResponseBody, input=turns):
        assert '"clock"' in prompt


@pytest.mark.parametrize("odd", [{"role": "assistant", "tool_calls": 5}, {"role": "narrator"}, {}])
def test_an_old_turn_with_one_bad_field_keeps_its_text(served, odd):
    messages = [*ASKED, odd | {"content": "It is noon."}, THANKS]
    assert "It is noon.\n[Content of type unknown" in served.prompt(messages=messages)
    assert served.to_request(messages=messages)[1].warnings


def test_a_new_turn_with_an_unknown_role_is_refused(served):
    assert refusal(served, messages=[*ASKED, {"role": "usr", "content": "Hi"}]).param.endswith(
        "role"
    )


@pytest.mark.parametrize("role", ["tool", "user", "assistant"])
def test_an_old_picture_becomes_a_note_and_a_warning(served, role):
    turn = {"role": role, "content": [{"type": "text", "text": "Look:"}, PICTURE]}
    messages = [*ASKED, CALLED, turn, THANKS]
    assert f"Look:\n{NOTE}" in served.prompt(messages=messages)
    assert served.to_request(messages=messages)[1].warnings == [
        "Left out content of type image_url."
    ]


def test_a_picture_in_the_newest_user_message_is_refused(served):
    asked = {"role": "user", "content": [PICTURE]}
    as_item = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    bodies = [{"kind": ResponseBody, "input": [*ASKED, each]} for each in (asked, as_item)]
    bodies.append({"kind": ResponseBody, "input": [as_item, {"type": "input_text", "text": "Hm?"}]})
    bodies.append({"messages": [THANKS | {"images": ["AAAA"]}]})
    for fields in {"messages": [*ASKED, asked, CALLED]}, *bodies:
        error = refusal(served, **fields)
        assert (error.code, "image" in str(error)) == ("unsupported_value", True)


@pytest.mark.parametrize("content", [5, [{"type": "text", "content": "Hi"}], [["Hi"]]])
def test_a_malformed_message_is_refused_when_new_and_noted_when_old(served, content):
    odd = {"role": "user", "content": content}
    for name, kind in ("messages", {}), ("input", {"kind": ResponseBody}):
        refusal(served, **kind, **{name: [*ASKED, odd]})
        fields = kind | {name: [*ASKED, odd, {"role": "assistant", "content": content}, THANKS]}
        assert served.prompt(**fields).count("left out") == 2
        assert served.to_request(**fields)[1].warnings == ["Left out content of type unknown."]


def test_a_result_whose_call_is_lost_reaches_a_template_that_forbids_that(model, tmp_path):
    check = "{% if m.role == 'tool' %}{{ raise_exception('no call') }}{% endif %}"
    (tmp_path / "t").write_text(
        templates.QWEN.replace("{{ m.content }}", check + "{{ m.content }}")
    )
    result = {"type": "function_call_output", "call_id": "c1", "output": "noon"}
    served = Served(model, str(tmp_path / "t"))
    assert "noon" in served.prompt(kind=ResponseBody, input=[*ASKED, {"id": "fc_1"}, result])


def test_a_reference_reads_as_the_item_that_it_names(served):
    script = '<think>Ask.</think>Wait.<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    settings = {"kind": ResponseBody, "tools": [{"name": "clock"}]}
    output = served.reply_to(script, "stop", input="Hi", **settings)["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    prompt = served.prompt(input=[*ASKED, *references, THANKS], **settings)
    assert prompt == served.prompt(input=[*ASKED, *output, THANKS], **settings)
    assert 'Ask.|Wait.<tool_call>\n{"name": "clock"' in prompt


def test_an_item_that_was_not_stored_or_is_gone_becomes_a_note(served, monkeypatch):
    def reference(**fields):
        (item,) = served.reply_to("Hello", kind=ResponseBody, input="Hi", **fields)["output"]
        return {"id": item["id"]}

    monkeypatch.setattr(store, "MAX_STORED_BYTES", 200)
    unknown = {"type": "compaction", "content": 5}
    evicted, unstored = reference(), reference(store=False)
    reference()
    for item in unknown, unstored, evicted:
        fields = {"kind": ResponseBody, "input": [*ASKED, item, THANKS]}
        assert "system\n|[Content of type" in served.prompt(**fields)
        assert served.to_request(**fields)[1].warnings
