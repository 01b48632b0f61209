"""Conversations, fitted to templates that drop or refuse parts of them."""

from typing import get_args

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import templates
from twinpool.cli.options import ToolCallParserChoice
from twinpool.server.errors import ApiError
from twinpool.server.text.template import ChatTemplate
from twinpool.server.text.tools import formats

TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
EACH = "{%% for m in messages %%}%s[{{ m.role }}:{{ m.content }}]{%% endfor %%}"


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


def calling(*ids):
    functions = ({"name": "f", "arguments": {"a": id}} for id in ids)
    calls = [{"id": f["arguments"]["a"], "type": "function", "function": f} for f in functions]
    return say("assistant", "", tool_calls=calls)


def result(id):
    return say("tool", f"result of {id}", tool_call_id=id)


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def rendered(source, messages, tools=(), name=None):
    return ChatTemplate(source, {}, name).render(messages, list(tools), {})


@pytest.mark.parametrize("family", ["qwen", "coder", "glm", "gemma", "dsml"])
def test_a_template_that_shows_everything_gives_the_prompt_of_transformers(family):
    source = templates.FAMILIES[family][0]
    messages = [say("system", "s"), say("user", "u"), calling("x", "y"), result("y"), result("x")]
    (expected,), _ = render_jinja_template([messages], TOOLS, chat_template=source)
    assert rendered(source, messages, TOOLS) == expected


def test_calls_that_a_template_drops_are_written_in_the_models_format():
    prompt = rendered(templates.GRANITE, [say("user", "u"), calling("x", "y"), result("x")], TOOLS)
    assert (
        '<|tool_call|>[{"name": "f", "arguments": {"a": "x"}}, '
        '{"name": "f", "arguments": {"a": "y"}}]'
        "<|end|><|start|>tool\nresult of x<|end|>"
    ) in prompt


def test_results_that_a_template_drops_come_from_the_user():
    source = (
        "{# <tool_call> tools #}" + EACH.replace("messages", "messages if m.role != 'tool'") % ""
    )
    prompt = rendered(source, [say("user", "u"), calling("x"), result("x")])
    assert prompt.endswith("[user:<tool_response>\nresult of x\n</tool_response>]")


def test_tools_that_a_template_does_not_list_come_with_an_example_in_the_models_format():
    prompt = rendered(templates.DEEPSEEK, [say("user", "u")], TOOLS)
    assert '{"name": "f"' in prompt and "<its name><｜tool▁sep｜><a JSON object>" in prompt
    assert "<tool_response>" not in prompt


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": ["a"], "default": "a"}, "[default a]"),
        ({"enum": [1], "default": 1}, "[default 1]"),
        ({"oneOf": [{}], "default": None}, "[default null]"),
        ({"default": 1}, '<tools>\n{"name": "f", "parameters": {"default": 1}}'),
    ],
)
def test_a_schema_that_a_template_fails_on_is_still_shown(schema, expected):
    listing = (
        "{# <tool_call> #}{% for f in (tools or []) | map(attribute='function') %}"
        "{{ f.description }}[{{ 'default ' + f.parameters.get('default', '') }}]{% endfor %}"
    )
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert expected in rendered(listing + EACH % "", [say("user", "u")], tools)


def test_phi_gets_its_tools_in_the_system_message_and_results_in_a_role_of_their_own():
    prompt = rendered(templates.PHI, [say("user", "u"), calling("x"), result("x")], TOOLS)
    assert prompt.startswith('<|start|>system\n<|tool|>[{"name": "f"')
    assert "<|start|>tool_response\nresult of x" in prompt


@pytest.mark.parametrize("strictness", ["", refusing("messages[1].tool_calls | length > 1")])
def test_where_a_message_has_one_call_each_is_followed_by_its_own_result(strictness):
    messages = [say("user", "u"), calling("x", "y"), result("y"), result("x")]
    prompt = rendered(
        strictness.replace("messages[1]", "(messages + [{}])[1]") + templates.LLAMA, messages
    )
    places = [prompt.index(each) for each in ('"x"', "result of x", '"y"', "result of y")]
    assert places == sorted(places) and "<|python_tag|>" not in prompt


@pytest.mark.parametrize(
    "source",
    [
        EACH % refusing("m.role == 'system'"),
        EACH.replace("messages", "messages if m.role != 'system'") % "",
    ],
)
def test_a_system_message_that_is_refused_or_dropped_goes_before_the_users(source):
    assert rendered(source, [say("system", "s"), say("user", "u")]) == "[user:s\n\nu]"


def test_a_user_may_speak_after_a_result():
    check = refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'")
    messages = [say("user", "u"), calling("x"), result("x"), say("user", "v")]
    prompt = rendered("{# <tool_call> tools #}" + EACH % (check + "{{ m.tool_calls }}"), messages)
    assert prompt.endswith("[tool:result of x][assistant: ][user:v]")


def test_a_greeting_may_come_first_and_answers_may_follow_one_another():
    source = EACH % refusing("(m.role == 'user') != (loop.index0 is even)")
    messages = [say("assistant", "a"), say("assistant", "b"), say("user", "u")]
    assert rendered(source, messages) == "[user: ][assistant:a\n\nb][user:u]"


def test_arguments_that_a_template_cannot_write_are_written_as_text():
    call = {"id": "x", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}
    prompt = rendered(templates.CODER, [say("user", "u"), say("assistant", "", tool_calls=[call])])
    assert "<function=f>" in prompt


def test_what_no_change_helps_is_refused_in_the_templates_words():
    with pytest.raises(ApiError, match="refuses these messages: no"):
        rendered(EACH % refusing("'!' in m.content"), [say("user", "!")])


def test_a_named_format_serves_a_template_that_shows_none():
    prompt = rendered(EACH % "", [say("user", "u"), calling("x")], name="glm47")
    assert "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value></tool_call>" in prompt
    assert ChatTemplate(templates.MISTRAL_NAMED, {}, "mistral").calls == formats.MISTRAL_NAMED
    assert get_args(ToolCallParserChoice) == ("auto", *formats.FORMAT_NAMES)


def test_a_result_follows_its_own_call_when_another_call_has_none():
    prompt = rendered(templates.LLAMA, [say("user", "u"), calling("x", "y"), result("y")])
    assert prompt.index('"x"') < prompt.index('"y"') < prompt.index("result of y")


def test_a_late_system_message_that_would_be_dropped_comes_from_the_user():
    source = (
        "{{ messages[0].content }}"
        + EACH.replace("messages", "messages if m.role != 'system'") % ""
    )
    messages = [say("system", "s"), say("user", "u"), say("system", "t")]
    assert rendered(source, messages) == "s[user:u\n\nt]"
    assert rendered(EACH % "", messages) == "[system:s][user:u][system:t]"
