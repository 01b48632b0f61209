"""The README's own command and model."""

from containers import DEFAULT


def test_the_openai_sdk_streams_an_answer_through_both_pools(projects):
    stack = projects("default")
    stack.up()
    stream = stack.openai.chat.completions.create(
        model=DEFAULT,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_tokens=32,
        stream=True,
    )
    assert stream.response.headers["X-Twinpool-Path"] == "split"
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
