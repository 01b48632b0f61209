import pytest

from twinpool.bench.errors import BenchError
from twinpool.bench.trace import Request, read_trace

FIRST = '{"arrival": 10, "prompt": "Café\u2028?", "output_tokens": 8, "label": "chat"}'
SECOND = '{"arrival": 11.5, "prompt": null, "prompt_tokens": 2e3, "output_tokens": 1, "id": 7}'


@pytest.fixture
def read(tmp_path):
    def save_and_read(data):
        (file := tmp_path / "trace.jsonl").write_bytes(data)
        return read_trace(file)

    return save_and_read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_trace_reads_alike_however_it_was_saved(read, encoding, end):
    assert read(end.join(["", SECOND, " \t", FIRST, ""]).encode(encoding)) == [
        Request(0, "Café\u2028?", 8, "chat", line=4),
        Request(1.5, 2000, 1, line=2),
    ]


def test_a_label_is_trimmed_and_may_be_empty(read):
    lines = [FIRST.replace("chat", label) for label in (" chat ", "")]
    assert [each.label for each in read("\n".join(lines).encode())] == ["chat", None]


def test_files_joined_end_to_end_are_one_trace(read):
    assert len(read(2 * f"{FIRST}\r\n".encode("utf-8-sig"))) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"arrival": 1,', "not JSON"),
        ("[1, 2]", "one object"),
        ('{"time": 1, "prompt": "a", "output_tokens": 1}', '"arrival" is missing'),
        ('{"arrival": -1, "prompt": "a", "output_tokens": 1}', "seconds, 0 or more, not -1"),
        ('{"arrival": NaN, "prompt": "a", "output_tokens": 1}', "not NaN"),
        ('{"arrival": 1700000000000, "prompt": "a", "output_tokens": 1}', "number of seconds"),
        ('{"arrival": "1,5", "prompt": "a", "output_tokens": 1}', 'not "1,5"'),
        ('{"arrival": 1, "output_tokens": 1}', '"prompt" or "prompt_tokens"'),
        ('{"arrival": 1, "prompt": "a", "prompt_tokens": 1, "output_tokens": 1}', "not both"),
        ('{"arrival": 1, "prompt": 5, "output_tokens": 1}', '"prompt" must be some text'),
        ('{"arrival": 1, "prompt": "\\ud83d", "output_tokens": 1}', "surrogate"),
        ('{"arrival": 1, "prompt_tokens": 1.5, "output_tokens": 1}', "whole number"),
        ('{"arrival": 1, "prompt": "a", "output_tokens": true}', "not true"),
        ('{"arrival": 1, "prompt": "a", "output_tokens": 0}', "not 0"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    with pytest.raises(BenchError, match=f"line 3: .*{cause}"):
        read(f"{FIRST}\r\n\r\n{line}\r\n".encode())


def test_another_encoding_is_not_guessed(read):
    with pytest.raises(BenchError, match=r"line 2: .*save the file as UTF-8"):
        read(f'{SECOND}\n{{"prompt": "Café"}}'.encode("cp1252"))


def test_a_file_in_utf_16_that_was_cut_short_is_refused_at_its_line(read):
    with pytest.raises(BenchError, match=r"line 3: not UTF-16"):
        read(f"{SECOND}\r\n{SECOND}\r\n{SECOND}".encode("utf-16")[:-1])


def test_an_empty_trace_is_refused(read):
    with pytest.raises(BenchError, match="holds no requests"):
        read(b"\n")
