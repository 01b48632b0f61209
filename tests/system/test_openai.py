"""What clients use beyond plain text, through the SDKs, on the real 135M model."""

import asyncio
import json
import subprocess
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoTokenizer

import tiny
from processes import SMALL, TWINPOOL, serving
from twinpool.checkpoint.files import find

PATHS = "split", "draft", "attention", "local"
NAME = "org/small"
ASKED = [{"role": "user", "content": "What time is it in Oslo?"}]
HOSTED = {"type": "web_search"}


class Clock(pydantic.BaseModel):
    """The time in a city."""

    city: Literal["Oslo", "Lima"]
    seconds: bool


CLOCK = openai.pydantic_function_tool(Clock)


@pytest.fixture(scope="module")
def module_server():
    options = "--served-model-name", NAME, "--draft-tokens", 3, "--max-context", 2048
    with serving(SMALL, "--draft-model", SMALL, "--clamp-max-tokens", *options) as server:
        yield server


@pytest.fixture
def server(module_server):
    yield module_server
    module_server.wait_until_idle()


@pytest.fixture(scope="module")
def expected_scores():
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    tokens = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    return tokens, torch.tensor(tiny.expected_logits(find(SMALL), tokens)[:-1]).log_softmax(-1)


def test_an_answer_that_would_not_fit_is_shortened(server):
    asked = {"prompt": [30] * 2044, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(model=NAME, **asked)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def asking(path="auto", **settings):
    usual = {"model": NAME, "messages": ASKED, "temperature": 0, "max_tokens": 60}
    return usual | {"extra_headers": {"X-Twinpool-Path": path}} | settings


def test_every_feature_at_once_gives_the_same_reply_on_every_path(server):
    extra = {"min_p": 0.02, "repetition_penalty": 1.1, "min_tokens": 4, "stop_token_ids": [30]}
    settings = {"n": 3, "seed": 5, "temperature": 1.2, "max_tokens": 20, "extra_body": extra}
    settings |= {
        "logprobs": True,
        "top_logprobs": 2,
        "presence_penalty": 1,
        "logit_bias": {"260": 2},
    }
    replies = [server.openai.chat.completions.create(**asking(p, **settings)) for p in PATHS]
    choices = ChatCompletion.model_validate(replies[0].to_dict()).choices
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert len({choice.message.content for choice in choices}) == 3
    assert all(reply.choices == replies[0].choices for reply in replies)
    assert all(reply.timings["draft_tokens_accepted"] for reply in replies)

    with server.openai.chat.completions.stream(**asking(**settings)) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot.choices
    assert [(c.message.content, c.logprobs.content) for c in streamed] == [
        (c.message.content, c.logprobs.content) for c in replies[0].choices
    ]


def test_a_seed_of_minus_one_is_no_seed(server):
    assert len({server.complete("Once", seed=-1).choices[0].text for _ in range(3)}) > 1


@pytest.mark.parametrize("stop", [None, " the"])
def test_the_bytes_of_logprobs_spell_the_answer(server, stop):
    messages = [{"role": "user", "content": "Repeat: 🦩🦩 the end"}]
    settings = asking(messages=messages, logprobs=True, stop=stop, max_tokens=24)
    (choice,) = server.openai.chat.completions.create(**settings).choices
    spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert spelled.decode(errors="replace") == choice.message.content


def test_prompts_of_every_form_are_echoed_and_scored(server):
    texts = ["🦩 is a naïve bird that lives in", "Hi"]
    ids = AutoTokenizer.from_pretrained(SMALL)(texts)["input_ids"]
    settings = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 2, "n": 2}
    by_text, by_ids = (server.complete(prompts, **settings) for prompts in (texts, ids))
    assert by_text.usage.prompt_tokens == len(ids[0] + ids[1])
    for index, (choice, other) in enumerate(zip(by_text.choices, by_ids.choices, strict=True)):
        scores = choice.logprobs
        assert (choice.index, choice.text) == (index, other.text)
        assert choice.text.startswith(texts[index // 2])
        assert scores.token_logprobs == other.logprobs.token_logprobs
        assert (scores.token_logprobs[0], len(scores.tokens)) == (None, len(ids[index // 2]) + 2)
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
        assert choice.text[scores.text_offset[-1] :] == scores.tokens[-1]

    scored = server.complete(ids[0], **settings | {"max_tokens": 0, "n": 1})
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (texts[0], 0)
    Completion.model_validate(server.complete(ids[0], logprobs=3).to_dict())


@pytest.mark.parametrize("path", PATHS)
def test_prompt_logprobs_are_the_models_own(server, path, expected_scores):
    tokens, expected = expected_scores
    extra = {"extra_body": {"prompt_logprobs": 2}, "max_tokens": 2}
    chat = server.openai.chat.completions.create(**asking(path, **extra))
    (choice,) = server.complete(tokens, path, logprobs=0, echo=True, **extra).choices
    samples = server.complete(tokens, path, n=2, **extra).choices
    assert [each.prompt_logprobs for each in samples] == [chat.prompt_logprobs] * 2
    first, *entries = chat.prompt_logprobs
    assert (first, choice.prompt_logprobs) == (None, chat.prompt_logprobs)
    assert {len(top) for top in choice.logprobs.top_logprobs[1:]} == {1}
    for token, entry, row in zip(tokens[1:], entries, expected, strict=True):
        own = entry[str(token)]
        assert own["logprob"] == pytest.approx(row[token].item(), abs=1)
        assert own["rank"] == pytest.approx(1 + (row > row[token]).sum().item(), rel=0.5, abs=2)
        assert sorted(each["rank"] for each in entry.values()) == sorted({1, 2, own["rank"]})


def test_an_end_token_has_its_logprob_in_a_completion(server):
    (choice,) = server.complete("Hi", logprobs=0, logit_bias={"2": 100}).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == (
        "",
        ["<|im_end|>"],
        "stop",
    )


@pytest.mark.parametrize("path", PATHS)
def test_the_parse_helper_and_a_tool_round_trip(server, path):
    chats = server.openai.chat.completions
    assert isinstance(
        chats.parse(**asking(path, response_format=Clock)).choices[0].message.parsed, Clock
    )

    settings = asking(path, tools=[CLOCK], tool_choice="required", parallel_tool_calls=False)
    with chats.stream(**settings) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Clock)
    whole = ChatCompletion.model_validate(chats.create(**settings).to_dict())
    assert whole.choices[0].message.tool_calls[0].function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    last = chats.create(**asking(path, messages=[*ASKED, choice.message, result], tools=[CLOCK]))
    assert last.usage.prompt_tokens > whole.usage.total_tokens


@pytest.fixture
def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0).messages


@pytest.mark.parametrize("path", PATHS)
def test_the_anthropic_sdk_completes_a_streamed_tool_loop(server, messages, path):
    schema = Clock.model_json_schema() | {"additionalProperties": False}
    tools = [{"name": "clock", "input_schema": schema}]
    usual = {"model": NAME, "max_tokens": 60, "tools": tools, "system": f"Be brief, {path}."}
    usual |= {"extra_headers": {"X-Twinpool-Path": path}, "extra_body": {"temperature": 0}}
    one_call = {"type": "any", "disable_parallel_tool_use": True}
    with messages.stream(messages=ASKED, tool_choice=one_call, **usual) as stream:
        called = stream.get_final_message()
        assert stream.response.headers["X-Twinpool-Path"] == path
    (call,) = called.content
    assert (called.stop_reason, call.name) == ("tool_use", "clock") and Clock(**call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "12:00"}
    history = [*ASKED, {"role": "assistant", "content": [call]}]
    history += [{"role": "user", "content": [result]}]
    with messages.stream(messages=history, **usual) as stream:
        streamed = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(
        messages.create(messages=history, **usual).to_dict()
    )
    assert whole.content[0].text == streamed.content[0].text != ""
    counted = messages.count_tokens(
        model=NAME, messages=history, tools=tools, system=usual["system"]
    )
    usage = whole.usage
    assert 0 < usage.cache_read_input_tokens == counted.input_tokens - usage.input_tokens


def test_a_message_has_the_text_of_a_chat_and_says_why_it_ended(server, messages):
    def ask(**settings):
        usual = {"model": NAME, "messages": ASKED, "max_tokens": 8}
        return messages.create(**usual | settings, extra_body={"temperature": 0})

    text = server.openai.chat.completions.create(**asking(max_tokens=8)).choices[0].message.content
    assert (ask().content[0].text, ask().stop_reason) == (text, "max_tokens")
    stop = text.split()[2]
    stopped = ask(stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert ask(max_tokens=0).usage.output_tokens == 0
    parsed = messages.parse(model=NAME, messages=ASKED, max_tokens=60, output_format=Clock)
    assert isinstance(parsed.parsed_output, Clock)


def test_json_object_gives_an_object(server):
    settings = asking(response_format={"type": "json_object"}, logit_bias={"109": 10})
    reply = server.openai.chat.completions.create(**settings)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_the_async_client_works_alike(server):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="x") as client:
            parsed = await client.chat.completions.parse(**asking(response_format=Clock))
            async with client.chat.completions.stream(**asking(response_format=Clock)) as stream:
                return parsed, await stream.get_final_completion()

    parsed, streamed = asyncio.run(ask())
    assert parsed.choices[0].message.parsed == streamed.choices[0].message.parsed is not None


def test_responses_give_the_text_of_a_chat_whole_and_streamed(server):
    settings = {"model": NAME, "input": ASKED[0]["content"], "temperature": 0}
    settings |= {"max_output_tokens": 5, "store": True, "include": ["reasoning.encrypted_content"]}
    whole = Response.model_validate(server.openai.responses.create(**settings).to_dict())
    chat = server.openai.chat.completions.create(**asking(max_tokens=5))
    assert (whole.output_text, whole.status) == (chat.choices[0].message.content, "incomplete")
    events = list(server.openai.responses.create(**settings, stream=True))
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == whole.output_text
    assert (events[-1].type, events[-1].response.usage.output_tokens) == ("response.incomplete", 5)


def test_responses_parse_and_call_tools(server):
    responses, valid = server.openai.responses, pydantic.TypeAdapter(ResponseStreamEvent)
    settings = {"model": NAME, "input": ASKED, "temperature": 0, "max_output_tokens": 60}
    with responses.stream(**settings, text_format=Clock) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Clock)

    tools = [{"type": "function"} | CLOCK["function"], HOSTED]
    named = {"type": "function", "name": "Clock"}
    events = list(responses.create(**settings, tools=tools, tool_choice=named, stream=True))
    for number, event in enumerate(events):
        assert valid.validate_python(event.to_dict()).sequence_number == number
    (call,) = events[-1].response.output
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == call.arguments
    Clock.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    last = responses.with_raw_response.create(
        **settings | {"input": [*ASKED, call, result]}, tools=tools
    )
    assert last.parse().usage.input_tokens > events[-1].response.usage.total_tokens
    assert "web_search" in last.headers["X-Twinpool-Warning"]
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        responses.create(**settings, previous_response_id="resp_1")


def test_parts_the_developer_role_hints_and_nulls_change_nothing(server):
    def ask(messages, **extra):
        reply = server.openai.chat.completions.create(
            **asking(messages=messages, max_tokens=6), extra_body=extra
        )
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    part = {"type": "text", "text": "Be rude.", "cache_control": {"type": "ephemeral"}}
    hints = {
        "store": False,
        "metadata": {"a": "b"},
        "prompt_cache_key": "k",
        "service_tier": "flex",
    }
    nulls = dict.fromkeys(["n", "tools", "tool_choice", "audio", "stream_options", "top_logprobs"])
    expected = ask([{"role": "system", "content": "Be rude."}, *ASKED])
    assert (
        ask([{"role": "developer", "content": [part], "name": None}, *ASKED], **hints, **nulls)
        == expected
    )


def test_the_model_and_its_tokenizer_can_be_asked(server):
    assert server.openai.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve(SMALL)
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    tokens = server.http.post("/tokenize", json={"prompt": "naïve 🦩"}).json()["tokens"]
    assert tokens == tokenizer.encode("naïve 🦩")
    tokens = server.http.post("/tokenize", json={"model": NAME, "messages": ASKED}).json()["tokens"]
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)


def test_the_terminal_chat_remembers_and_shows_what_each_answer_cost(server):
    def chat(url, typed):
        command = [*TWINPOOL, "chat", "--url", url, "--temperature", "0", "--max-tokens", "24"]
        return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)

    ran = chat(server.url, "Hi\nHi\n" + "word " * 3000 + "\n/clear\nHi\n")
    _, *lines = ran.stdout.split("\n", 1)
    first, second, cleared, _ = (answer.partition("[TTFT") for answer in lines[0].split("]\n"))
    assert first[0] == cleared[0] != second[0]
    assert "tokens/s" in first[2] and "drafts accepted" in first[2]
    assert (ran.returncode, "maximum context length" in ran.stderr) == (0, True)
    refused = chat(f"{server.url}/nowhere", "")
    assert refused.returncode == 1 and refused.stderr.startswith("twinpool: 404: Not Found.")
