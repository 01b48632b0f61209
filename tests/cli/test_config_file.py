"""--config, and how the models that it lists divide the machine."""

from types import SimpleNamespace

import pytest
import typer

from twinpool.cli import shares
from twinpool.cli.failure import StartError
from twinpool.cli.main import app
from twinpool.cli.options import DEFAULT_MODEL

TWO = """
port = 9000
max-context = 100
cors_origins = ["https://a.example", "https://b.example"]

[[models]]
model = "a"
aliases = ["fast"]
max-context = 200
decode-memory = "1GiB"
no-prefix-cache = true

[[models]]
model = "b"

[[models]]
model = "e"
task = "embed"
"""


@pytest.fixture
def parsed(tmp_path):
    def parse(text, *words, command="serve", encoding="utf-8"):
        (file := tmp_path / "twinpool.toml").write_text(text, encoding)
        command = typer.main.get_command(app).commands[command]
        return command.make_context("serve", ["--config", str(file), *words])

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_model_has_its_own_options_and_the_files(parsed, encoding):
    context = parsed(TWO.replace("\n", "\r\n"), encoding=encoding)
    a, b, e = context.obj
    assert context.params["cors_origins"] == "https://a.example,https://b.example"
    assert (a.names, a.values["decode_memory"], a.values["no_prefix_cache"]) == (
        ["a", "fast"],
        1 << 30,
        True,
    )
    assert [each.values.get("max_context") for each in (a, b, e)] == [200, 100, None]
    assert (context.params["port"], b.values["decode_memory"], e.task) == (9000, None, "embed")


def test_a_flag_beats_a_variable_which_beats_the_file(parsed, monkeypatch):
    monkeypatch.setenv("TWINPOOL_MAX_CONTEXT", "300")
    monkeypatch.setenv("TWINPOOL_PORT", "9001")
    context = parsed(TWO, "--port", "9002")
    assert [each.values["max_context"] for each in context.obj[:2]] == [300, 300]
    assert context.params["port"] == 9002


def test_a_model_on_the_command_line_is_served_in_place_of_the_files(parsed):
    def names(*words, text=TWO):
        return [each.names for each in parsed(text, *words).obj]

    assert (names("fast"), names("c")) == ([["a", "fast"]], [["c"]])
    assert names("--rerank-model", "r", text="") == [[DEFAULT_MODEL], ["r"]]
    assert names(text='model = "m"\nembedding-model = "e"') == [["m"], ["e"]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("prot = 1", r"prot in .*did you mean port\?"),
        ('port = "many"', "port in .*integer"),
        ("port = 1\nhost = a\n", "line 2"),
        ("max-context = 5\nmax_context = 6", "max_context in .*once"),
        ("quiet = {a = 1}", "quiet in"),
        ("[models]\nmodel = 'a'", r"\[\[models\]\]"),
        ("model = 'b'\n[[models]]\nmodel = 'a'", "belongs in"),
        ("[[models]]\nprecision = 'int8'", "model of model 1 .*missing"),
        (f"{TWO}precision = 'int3'", "precision of model 3 .*int3"),
        (f"{TWO}port = 1", "port of model 3 .*above the first"),
        (f"{TWO}draft-model = 'x'", "draft-model of model 3 .*generates"),
        (f"{TWO}aliases = ['b']", "two models are named 'b'"),
        ("[[models]]\nmodel = 'a'\ntask = 'sing'", "task of model 1"),
    ],
)
def test_a_mistake_is_named_by_its_key(parsed, text, said):
    with pytest.raises(typer.BadParameter) as raised:
        parsed(text)
    with pytest.raises(ValueError, match=said):
        raise ValueError(raised.value.format_message())


@pytest.fixture
def placed(parsed, target, monkeypatch):
    def place(cores, free=64 << 30):
        monkeypatch.setattr(shares, "usable_cores", lambda: [*range(cores)])
        monkeypatch.setattr(shares, "free_memory", lambda: free)
        monkeypatch.setattr(shares, "memory_limit", lambda: None)
        entries = parsed(TWO, "--prefill-device", "cpu", "--decode-device", "cpu").obj
        models = [
            SimpleNamespace(
                settings=SimpleNamespace(served_name=each.names[0], max_context=None),
                target=target,
                drafter=None,
                context=64,
            )
            for each in entries
        ]
        every = [shares.LocalWorkers.of(each, {}, True) for each in entries]
        return [worker.share for worker in shares.place(every, models, "busy")]

    return place


@pytest.mark.parametrize("cores", [2, 9])
def test_a_worker_can_use_every_core_while_the_others_idle(placed, cores):
    *generating, embedding = placed(cores)
    for share in generating:
        assert sorted(cpu for cpu, _ in share.seats) == [*range(cores)]
        assert all(cpu in generating[owner].own for cpu, owner in share.borrowed)
    assert generating[1].own != generating[3].own and len(embedding.seats) == cores


def test_models_take_cards_of_their_own_while_there_are_any(parsed, monkeypatch):
    monkeypatch.setattr(shares, "gpus", lambda: shares.Gpus({f"cuda:{n}": 1 for n in range(4)}))
    every = [shares.LocalWorkers.of(each, {}, True) for each in parsed(TWO).obj]
    devices = [[x for _, x in local.ranks] for local in shares.with_devices(every, False)]
    assert devices == [["cuda:0", "cuda:2"], ["cuda:1", "cuda:3"], ["cpu"]]


def test_models_share_the_memory_or_are_refused_with_the_figures(placed):
    assert sum(share.free_memory for share in placed(2)[::2]) == pytest.approx(64 << 30, abs=16)
    with pytest.raises(StartError, match=r"need 3\.\dGiB .*\(a 1\.9GiB, b \d+MiB, e .*1\.6GiB"):
        placed(2, free=2 << 30)
