import pytest

from twinpool.bench.endpoint import api_root
from twinpool.bench.errors import BenchError


@pytest.mark.parametrize(
    ("text", "root"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("http://[::1]:8000/", "http://[::1]:8000/v1"),
        ("https://host/v1/", "https://host/v1"),
        ("https://host/v1/chat/completions", "https://host/v1"),
        ("https://host/openai", "https://host/openai/v1"),
        ("https://host/v1beta/openai/", "https://host/v1beta/openai"),
    ],
)
def test_urls_are_read_as_people_write_them(text, root):
    assert api_root(text) == root


@pytest.mark.parametrize("text", ["", "tcp://host:1", "host:port", "host:99999", "http://a:b@host"])
def test_other_urls_are_refused(text):
    with pytest.raises(BenchError, match="URL"):
        api_root(text)
