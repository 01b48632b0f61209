"""End tokens, templates and vocabularies, wherever a checkpoint keeps them."""

import json
import shutil

import pytest
from served import ASKED, CITIES, CITY, TOOLS, Served
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

import tiny
from twinpool.checkpoint.files import find
from twinpool.server.errors import ApiError
from twinpool.server.text.prompts import PromptEncoder
from twinpool.server.text.vocabulary import Vocabulary

SETTINGS, MAP = "tokenizer_config.json", "special_tokens_map.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


def template(name):
    calls = "{# <tool_call> #}{{ tools or '' }}"  # So that the tools are left to the template.
    return name + calls + "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ own_token }}"


def with_files(target, tmp_path, files):
    folder = shutil.copytree(target.folder, tmp_path / "model")
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return find(str(folder))


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("padded"), vocab_size=300)))


def prompt(model, tools):
    return PromptEncoder(model, Vocabulary(model)).chat(ASKED, tools, {})[0]


@pytest.mark.parametrize(
    "files",
    [
        {SETTINGS: {"eos_token": "<|end|>"}},
        {SETTINGS: {"eos_token": {"__type": "AddedToken", "content": "<|end|>"}}},
        {SETTINGS: {"eos_token": "<|start|>"}, MAP: {"eos_token": {"content": "<|end|>"}}},
        {
            SETTINGS: {"eos_token": "<|end|>", "added_tokens_decoder": {}},
            MAP: {"eos_token": "<|start|>"},
        },
    ],
)
def test_the_tokenizers_end_token_joins_the_configured_ones(target, tmp_path, files):
    model = with_files(target, tmp_path, files | {"generation_config.json": {"eos_token_id": [1]}})
    assert model.config.end_tokens == {1, AutoTokenizer.from_pretrained(model.folder).eos_token_id}


def test_no_tokenizer_is_built_to_confirm_a_configured_end_token(target, tmp_path, monkeypatch):
    monkeypatch.delattr("twinpool.checkpoint.tokens.Tokenizer")
    files = {SETTINGS: {"eos_token": "<|end|>"}, "generation_config.json": {"eos_token_id": 257}}
    assert with_files(target, tmp_path, files).config.end_tokens == {tiny.END}


@pytest.mark.parametrize("outer", [None, 3])
def test_a_nested_config_names_the_end_token_if_the_outer_one_does_not(target, tmp_path, outer):
    config = json.loads((target.folder / "config.json").read_text())
    config |= {"eos_token_id": outer, "text_config": {"eos_token_id": [1, tiny.END]}}
    model = with_files(target, tmp_path, {"config.json": config})
    expected = GenerationConfig.from_model_config(config).eos_token_id
    assert model.config.end_tokens == ({expected} if outer else {*expected})
    assert outer or model.identity == target.identity


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("GPTNeoXTokenizerFast", ["</s>", "<|endoftext|>"]), ("GemmaTokenizer", ["</s>", "<eos>"])],
)
def test_the_tokenizer_class_gives_the_end_token_that_no_file_names(
    tmp_path, find_in_process, kind, tokens
):
    tokenizer = tiny.byte_tokenizer(tokens)
    saved = tiny.save_model(tmp_path / "saved", tokenizer=tokenizer, family="qwen3")
    (saved / SETTINGS).write_text(json.dumps({"tokenizer_class": kind}))
    (end,) = find_in_process(str(saved)).config.end_tokens
    assert tokenizer.id_to_token(end) == AutoTokenizer.from_pretrained(saved).eos_token


LISTED = {"259": {"content": "<|eot|>", "special": True}, "258": {"content": "<think>"}}


@pytest.mark.parametrize(
    "files",
    [
        {SETTINGS: {"eos_token": "<|eot|>", "added_tokens_decoder": LISTED}},
        {SETTINGS: {"pad_token": "<pad>", "eos_token": "<|eot|>", "bos_token": "<think>"}},
        {SETTINGS: {"eos_token": "<|eot|>", "additional_special_tokens": ["<think>"]}},
        {MAP: {"eos_token": "<|eot|>", "extra_special_tokens": [{"content": "<think>"}]}},
        {MAP: {"eos_token": "<|eot|>"}, "added_tokens.json": {"<|eot|>": 259, "<think>": 258}},
        {
            SETTINGS: {
                "eos_token": "<|end|>",
                "added_tokens_decoder": {
                    "257": {"content": "<|end|>", "special": True, "rstrip": True}
                },
            }
        },
    ],
)
def test_tokens_outside_the_tokenizers_own_file_are_added(padded, tmp_path, files):
    model, text = with_files(padded, tmp_path, files), "<think>a<|eot|><pad><|end|> b"
    theirs = AutoTokenizer.from_pretrained(model.folder)
    ours, ids = model.tokenizer(), theirs.encode(text)
    assert ours.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert model.config.end_tokens == {theirs.eos_token_id}
    assert model.identity == padded.identity


def test_an_answer_stops_at_the_tokenizers_end_token(target, tmp_path):
    model = with_files(
        target, tmp_path, {SETTINGS: {"eos_token": "<|end|>", "chat_template": tiny.TEMPLATE}}
    )
    served = Served(model)
    sampling = served.to_request(logit_bias={str(tiny.END): 100})[1].sampling
    answer = served.cluster.generate([1, 2], 9, "split", sampling)
    assert (answer.tokens, answer.ends) == ([tiny.END], ["stop"])


NAMED = [{"name": name, "template": template(name)} for name in ("default", "tool_use")]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": template("file"), TOOL_USE: template("tools")},
        {"chat_template.jinja": template("file"), SETTINGS: {"chat_template": NAMED}},
        {"additional_chat_templates/default.jinja": template("named")},
        {"chat_template.jinja": template("file"), "additional_chat_templates/rag.jinja": "{% ?"},
        {SETTINGS: {"chat_template": NAMED}, "chat_template.json": {"chat_template": "other"}},
        {SETTINGS: {"chat_template": {each["name"]: each["template"] for each in NAMED}}},
        {
            SETTINGS: {"chat_template": NAMED, "extra_special_tokens": {"own_token": "<|start|>"}},
            MAP: {"bos_token": "<|start|>", "eos_token": {"content": "<|end|>"}},
        },
    ],
)
def test_the_template_is_the_one_that_transformers_picks(target, tmp_path, files):
    model = with_files(target, tmp_path, files)
    theirs = AutoTokenizer.from_pretrained(model.folder)
    for tools in [], TOOLS:
        expected = theirs.apply_chat_template(ASKED, tools=tools or None)["input_ids"]
        assert prompt(model, tools) == expected


def test_a_processors_template_is_the_last_resort(target, tmp_path):
    files = {SETTINGS: {}, "chat_template.json": {"chat_template": template("only ")}}
    model = with_files(target, tmp_path, files)
    assert model.tokenizer().decode(prompt(model, [])) == "only Hi"


def with_added_tokens():
    return tiny.byte_tokenizer(["<|pad|>"], ["city"])


def with_merged_tokens():
    tokenizer = json.loads(tiny.byte_tokenizer().to_str())
    later = [*tiny.CONTROLS, "ci", "cit", "city"]
    tokenizer["model"]["vocab"] |= {text: 256 + i for i, text in enumerate(later)}
    tokenizer["model"]["merges"] = [["c", "i"], ["ci", "t"], ["cit", "y"]]
    return Tokenizer.from_str(json.dumps(tokenizer))


@pytest.mark.parametrize("tokenizer", [with_added_tokens, with_merged_tokens])
def test_a_tokenizer_may_have_more_tokens_than_the_model(tmp_path, tokenizer):
    settings = {"vocab_size": tiny.VOCABULARY, "max_position_embeddings": 512}
    folder = tiny.save_model(tmp_path, tokenizer=tokenizer(), eos_token_id=tiny.END, **settings)
    served = Served(find(str(folder)))
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert json.loads(served.chat(response_format=wanted)["message"]["content"]) in CITIES
    lacked = served.vocabulary.tokenizer.token_to_id("city")
    with pytest.raises(ApiError, match=f"token {lacked}") as refusal:
        served.to_request(messages=[{"role": "user", "content": "city"}])
    assert refusal.value.status == 400
