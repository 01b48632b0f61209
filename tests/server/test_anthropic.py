"""Anthropic's API, in memory. Its SDK's own types and stream reader judge the replies."""

import json

import pydantic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from served import ASKED, CITY, USAGE, Served

import templates
from twinpool.bridge.messages.attempts import Tokens
from twinpool.server.api.anthropic import CountTokensBody, MessagesBody
from twinpool.server.api.choice import ChoiceBuilder
from twinpool.server.errors import ApiError

CLOCK = {"name": "clock", "input_schema": CITY}
THINKS = {"thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
REFERENCE = {"type": "tool_reference", "tool_name": "clock"}
USUAL = {"kind": MessagesBody, "messages": ASKED, "max_tokens": 500}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    shown = "{{ m.reasoning_content }}|{{ m.content }}"
    (folder / "t.jinja").write_text(templates.QWEN.replace("{{ m.content }}", shown))
    return Served(templates.model_of("qwen", folder), str(folder / "t.jinja"))


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def call(arguments):
    return f'<tool_call>{{"name": "clock", "arguments": {arguments}}}</tool_call>'


def reply(served, script, finish="stop", **fields):
    """The message and its events, if the model wrote `script`. Whole, it must be the same."""
    body, request = served.to_request(**USUAL | fields | {"stream": True})
    writer, tokens = body.writer(served.preprocessor), served.vocabulary.tokenizer.encode(script)
    choice = ChoiceBuilder(0, request.prompts[0], request, served.vocabulary)
    steps = [Tokens("", 0, [token], None) for token in tokens.ids] + [Tokens("", 0, [], finish)]
    events = writer.opening(USAGE)
    for step in steps:
        events += writer.add(delta := choice.add_tokens(step)[0])
        if delta.finish:
            break
    frames = map(writer.frame, events + writer.closing(USAGE))
    events = [EVENT.validate_json(frame.partition(b"data: ")[2]) for frame in frames]
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    whole = Message.model_validate(writer.whole(USAGE))
    assert (whole.stop_reason, whole.stop_sequence) == (message.stop_reason, message.stop_sequence)
    assert [each.to_dict() for each in whole.content] == [x.to_dict() for x in message.content]
    return whole, events


def test_blocks_give_the_prompt_of_the_same_chat(served):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    uses = [{"type": "tool_use", "id": id, "name": "clock", "input": {"city": id}} for id in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("12"), REFERENCE]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No.", "is_error": True},
    ]
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Late."}}
    turns = [
        *ASKED,
        {"role": "assistant", "content": [thought, text("Wait."), *uses]},
        {"role": "user", "content": [*results, notes, text("So?")]},
    ]
    system = [text("x-anthropic-billing-header: cch=1f;"), text("Be brief."), text("Be kind.")]
    calls = [{"id": id, "function": {"name": "clock", "arguments": {"city": id}}} for id in "ab"]
    chat = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        *ASKED,
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "12\nclock"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: No."},
        {"role": "user", "content": "Notes\nLate.\nSo?"},
    ]
    fields = {"messages": turns, "system": system, "tools": [CLOCK]}
    tools = [{"name": "clock", "parameters": CITY}]
    assert served.prompt(**USUAL | fields | THINKS) == served.prompt(messages=chat, tools=tools)
    (prompt,) = served.to_request(messages=chat, tools=tools, enable_thinking=False)[1].prompts
    counted = CountTokensBody.parse({"model": "m"} | fields).answer(served.preprocessor)
    assert counted == {"input_tokens": len(prompt.tokens)}


def test_a_last_turn_of_the_assistants_is_continued(served):
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    assert served.prompt(**USUAL | {"messages": begun}).endswith("It is")


def test_what_cannot_be_read_is_noted_in_history_and_refused_in_the_question(served):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    fields = {"messages": [*ASKED, {"role": "user", "content": [result]}]}
    fields |= {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    _, request = served.to_request(**USUAL | fields)
    assert "web_search_20250305" in request.warnings[0] and "image" in request.warnings[1]
    with pytest.raises(ApiError, match="has image content"):
        served.to_request(**USUAL | {"messages": [{"role": "user", "content": [IMAGE]}]})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"tools": [{"input_schema": {}}]}, "tools.0.name"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"tool_choice": {"type": "required"}}, "tool_choice.type"),
        ({"stop_sequences": [""]}, "stop_sequences.0"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"system": "word " * 2048}, "prompt is too long"),
    ],
)
def test_a_fault_is_named(served, change, named):
    with pytest.raises(ApiError) as raised:
        served.to_request(**USUAL | change)
    assert named in raised.value.anthropic_body["error"]["message"]


@pytest.mark.parametrize(("is_disabled", "parallel"), [(True, False), (False, True)])
def test_parallel_use_can_be_disabled(served, is_disabled, parallel):
    choice = {"type": "auto", "disable_parallel_tool_use": is_disabled}
    body, _ = served.to_request(**USUAL, tools=[CLOCK], tool_choice=choice)
    assert body.allowed_calls().parallel == parallel


def test_thinking_text_and_calls_are_blocks_of_their_own(served):
    script = "<think>Hm.</think>Wait." + call('{"city": "Oslo"}') + call('{"city": "Lima"}')
    message, _ = reply(served, script, tools=[CLOCK], **THINKS)
    thought, said, *uses = message.content
    assert (thought.thinking, said.text, message.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert [use.input["city"] for use in uses] == ["Oslo", "Lima"] and uses[0].id != uses[1].id
    hidden = {"type": "adaptive", "display": "omitted"}
    assert reply(served, script, tools=[CLOCK], thinking=hidden)[0].content[0] == said


def test_a_calls_input_is_held_until_it_is_json_unless_its_tool_is_eager(served):
    def pieces(events):
        return [event.delta.partial_json for event in events if event.type == "content_block_delta"]

    assert pieces(reply(served, call("{city: Oslo}"), tools=[CLOCK])[1]) == ["{}"]
    eager = CLOCK | {"eager_input_streaming": True}
    streamed = pieces(reply(served, call('{"city": "Oslo"}'), tools=[eager])[1])
    assert len(streamed) > 2 and json.loads("".join(streamed)) == {"city": "Oslo"}


def test_each_way_to_end_has_its_reason(served):
    def reason(*arguments, **fields):
        message, _ = reply(served, *arguments, **fields)
        return message.stop_reason, message.stop_sequence, message.content[-1].type

    assert reason("") == ("end_turn", None, "text")
    assert reason("one two", stop_sequences=["x", "tw"]) == ("stop_sequence", "tw", "text")
    assert reason("one", "length", max_tokens=0)[0] == "max_tokens"
    assert reason("one", "length", max_tokens=2047)[0] == "model_context_window_exceeded"
    cut = call('{"city": "Oslo"}')[:-18]
    assert reason(cut, "length", max_tokens=0, tools=[CLOCK]) == ("max_tokens", None, "tool_use")
