import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fidelity import Reference, load, mean_divergence
from processes import SMALL, serving
from twinpool.checkpoint.files import find

COUNTING = "".join(f"{n}, " for n in range(1, 31)) + "31,"


def test_float32_gives_the_greedy_text_of_transformers_on_every_path():
    prompt = "The history of the bicycle begins in 1817, when a German inventor " * 5
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    inputs = tokenizer(prompt + "built", return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    expected = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    options = "--precision", "float32", "--draft-model", SMALL, "--draft-tokens", 3
    with serving(SMALL, *options, "--max-context", 256) as server:
        for path in "split", "draft", "local":
            reply = server.complete(prompt + "built", path, temperature=0, max_tokens=32)
            assert reply.choices[0].text == expected


def test_int8_and_int6_keep_to_their_divergence_bars():
    checkpoint = find(SMALL)
    prose = Reference(checkpoint).prose()
    plain, int8_kv = (mean_divergence(prose, load(checkpoint, "int8", kv)) for kv in (None, "int8"))
    assert 0 < plain <= 0.006 and int8_kv <= plain + 0.003
    assert plain < mean_divergence(prose, load(checkpoint, "int6")) <= 0.02


def test_int4_with_int8_kv_gives_the_same_text_on_every_path():
    options = "--precision", "int4", "--draft-model", SMALL, "--max-context", 256
    with serving(SMALL, *options, "--kv-precision", "int8") as server:
        assert {server.worker(pool)["kv_precision"] for pool in ("prefill", "decode")} == {"int8"}
        texts = {
            server.complete(COUNTING, path, temperature=0, max_tokens=12).choices[0].text
            for path in ("split", "draft", "attention", "local")
        }
        assert texts == {" 32, 33, 34,"}


def test_unlike_pools_serve_together():
    options = "--prefill-precision", "bfloat16", "--prefill-block-size", 64, "--max-context", 256
    decode = "--decode-precision", "int6", "--decode-kv-precision", "int8"
    with serving(SMALL, *options, *decode) as server:
        workers = [server.worker(pool) for pool in ("prefill", "decode")]
        assert [(w["precision"], w["block_tokens"], w["kv_precision"]) for w in workers] == [
            ("bfloat16", 64, "bfloat16"),
            ("int6", 32, "int8"),
        ]
        reply = server.complete(COUNTING, "split", temperature=0, max_tokens=12)
        assert reply.choices[0].text == " 32, 33, 34,"


def test_gpt2_with_distilgpt2_drafting_gives_the_text_of_transformers_on_every_path(
    find_in_process,
):
    name, prompt = "openai-community/gpt2", "The history of the bicycle begins"
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, max_new_tokens=24)
    options = "--draft-model", "distilbert/distilgpt2", "--draft-tokens", 2, "--max-context", 128
    find_in_process("distilbert/distilgpt2")  # The server then asks transformers only about gpt2.
    with serving(name, "--precision", "float32", *options) as server:
        for path in "split", "draft", "local":
            reply = server.complete(prompt, path, temperature=0, max_tokens=24)
            assert prompt + reply.choices[0].text == tokenizer.decode(output[0])
            assert reply.timings["draft_tokens_accepted"]
