"""What cannot be served is one line that names the cause."""

import time

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import tiny
from tiny_gguf import convert
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find

FLOATS = np.ones(192, np.float32), Type.F32


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*only for .*llama, .*qwen2"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"tokenizer.ggml.model": "t5"}, "the tokenizer 't5'"),
        ({"tokenizer.ggml.pre": "viking"}, "the pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.pre": None}, "the pre-tokenizer 'default'"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "token_type has 2 items"),
        ({"tokenizer.ggml.merges": ["no such"]}, "no tokens to merge as 'nosuch'"),
        ({"llama.rope.scaling.type": "longrope"}, "rotary scaling 'longrope'"),
        ({"llama.rope.dimension_count": 24}, "llama.rope.dimension_count = 24"),
        ({"llama.attention.causal": False}, "llama.attention.causal = False"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 1}, "the tensor 'blk.1.attn_k.weight'"),
        ({"llama.block_count": 2**31 - 1}, "21 tensors for 2147483647 layers"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count_kv": [2, 2]}, r"head_count_kv is \[2, 2\]"),
        ({"llama.feed_forward_length": 151}, r"ffn_gate.weight is \[150, 100\], and not \[151"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base is nan"),
    ],
)
def test_metadata_that_we_cannot_follow_is_named(target, tmp_path, fields, cause):
    with pytest.raises(CheckpointError, match=cause):
        find(str(convert(target, tmp_path / "a.gguf", fields=fields))).tokenizer()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"output.weight": (np.zeros((258, 74), np.uint8), Type.IQ2_XS)}, "type IQ2_XS.*Q4_K_M"),
        ({"blk.0.attn_q.bias": FLOATS}, "the tensor 'blk.0.attn_q.bias'"),
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({"rope_freqs.weight": FLOATS}, "rope_freqs.weight is not 24 positive numbers"),
    ],
)
def test_tensors_that_we_cannot_use_are_named(target, tmp_path, tensors, cause):
    with pytest.raises(CheckpointError, match=cause):
        find(str(convert(target, tmp_path / "a.gguf", tensors=tensors)))


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
def test_weights_that_are_not_finite_are_not_served(tmp_path, kind):
    original = find(str(tiny.save_model(tmp_path, hidden_size=64)))
    head = gguf.quantize(np.ones((258, 64), np.float32), kind)
    head.view(np.uint8)[200, :2] = 255
    path = convert(original, tmp_path / "a.gguf", tensors={"output.weight": (head, kind)})
    with pytest.raises(CheckpointError, match=r"output\.weight has values that are not finite"):
        tiny.backend(find(str(path)))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"<!DOCTYPE html>", "does not begin as a GGUF file does"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, start, cause):
    (tmp_path / "a.gguf").write_bytes(start)
    with pytest.raises(CheckpointError, match=cause):
        find(str(tmp_path / "a.gguf"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A file's bytes, and how many are its header."""
    folder = tmp_path_factory.mktemp("sound")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    original = find(str(tiny.save_model(folder, family="mixtral", num_local_experts=2, **sizes)))
    path = convert(original, folder / "a.gguf", Type.Q4_0)
    return path.read_bytes(), gguf.GGUFReader(path).data_offset


def test_a_file_that_is_cut_anywhere_is_refused(sound, tmp_path):
    (data, header), path = sound, tmp_path / "a.gguf"
    for size in [*range(64), *range(64, header, 23), *range(header, len(data) - 32, 997)]:
        path.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match="cut short" if size >= 4 else "does not begin"):
            find(str(path))


def test_a_file_that_is_cut_after_it_was_opened_is_refused(sound, tmp_path):
    (data, header), path = sound, tmp_path / "a.gguf"
    path.write_bytes(data)
    model = find(str(path))
    path.write_bytes(data[: header + 100])
    with pytest.raises(CheckpointError, match="cut short"):
        tiny.backend(model)


def test_damage_anywhere_in_the_header_is_harmless_or_one_line(sound, tmp_path):
    (data, header), path = sound, tmp_path / "a.gguf"
    seeded, refused = np.random.default_rng(0), 0
    offsets = [*range(24), *range(24, header, 7)]
    for at in offsets:
        damage = seeded.choice([b"\xff", b"\x01", b"\x7f" * 8, seeded.bytes(2)])
        path.write_bytes(data[:at] + damage + data[at + len(damage) :])
        try:
            model = find(str(path))
            model.tokenizer(), model.chat_templates()
        except CheckpointError as error:
            refused += 1
            assert str(error).isprintable() and len(str(error)) < len(str(path)) + 250
    assert refused > len(offsets) / 2


@pytest.mark.parametrize("count", [2**20, 2**31, 2**64 - 1])
@pytest.mark.parametrize("place", ["tensors", "keys", "string", "array"])
def test_a_damaged_count_in_a_large_file_is_found_quickly(tmp_path, place, count):
    def number(value, size=8):
        return value.to_bytes(size, "little")

    rest = {
        "tensors": number(count) + number(0),
        "keys": number(0) + number(count),
        "string": number(0) + number(1) + number(count),
        "array": number(0) + number(1) + number(0) + number(9, 4) + number(0, 4) + number(count),
    }
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF" + number(3, 4) + rest[place])
        file.truncate(8 << 30)  # A hole, which takes no room.
    started = time.process_time()
    with pytest.raises(CheckpointError, match="damaged"):
        find(str(tmp_path / "a.gguf"))
    assert time.process_time() - started < 2
