"""Which files a name means, in a folder and on a hub."""

import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from hub import ask_in_process, serving_hub
from tiny_gguf import convert
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find
from twinpool.checkpoint.gguf.names import choose, models_among, split_quant, tag_of

MODELS = models_among(
    [
        "README.md",
        "imatrix.gguf",
        "mmproj-F16.gguf",
        "Qwen3-8B-BF16.gguf",
        "Qwen3-8B-BF16-imatrix.gguf",
        "qwen3-8b-fp16.gguf",
        "Qwen3-8B.Q4_0.gguf",
        "Qwen3-8B-IQ4_XS-imatrix.gguf",
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen3-8B-Q4_K_M-00001-of-00002.gguf",
        "Qwen3-8B-Q4_K_M-00002-of-00002.gguf",
        "Qwen3-8B.imatrix.gguf",
        "Qwen3-8B-UD-Q4_K_M.gguf",
        "Qwen3-8B-UD-Q5_K_XL.gguf",
        "Qwen3-8B-Q6_K.gguf",
        "Qwen3-8B-Q6_K_L.gguf",
        "Q8_0/Qwen3-8B-00002-of-00002.gguf",
        "Q8_0/Qwen3-8B-00001-of-00002.gguf",
    ]
)


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        (None, "Qwen3-8B-Q4_K_M.gguf"),
        ("latest", "Qwen3-8B-Q4_K_M.gguf"),
        ("q4_k_m", "Qwen3-8B-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Qwen3-8B-UD-Q4_K_M.gguf"),
        ("Q5_K_XL", "Qwen3-8B-UD-Q5_K_XL.gguf"),
        ("BF16", "Qwen3-8B-BF16.gguf"),
        ("Qwen3-8B-Q4_K_M-00002-of-00002.gguf", "Qwen3-8B-Q4_K_M-00001-of-00002.gguf"),
        ("Q4_0", "Qwen3-8B.Q4_0.gguf"),
        ("Q6_K", "Qwen3-8B-Q6_K.gguf"),
        ("FP16", "qwen3-8b-fp16.gguf"),
        ("Q8_0", "Q8_0/Qwen3-8B-00001-of-00002.gguf"),
        ("qwen3-8b-00002-of-00002.gguf", "Q8_0/Qwen3-8B-00001-of-00002.gguf"),
    ],
)
def test_a_quant_chooses_one_file(quant, file):
    assert choose("org/x", MODELS, quant) == file
    assert choose("org/x", MODELS, tag_of(file, MODELS)) == file


@pytest.mark.parametrize("quant", ["F16", "Q4_K", "Q4_XS", "("])
def test_an_unknown_quant_lists_those_that_there_are(quant):
    listed = "Q8_0, BF16, IQ4_XS, Q4_K_M, Q6_K, Q6_K_L, UD-Q4_K_M, UD-Q5_K_XL, Q4_0, FP16"
    with pytest.raises(CheckpointError, match=f"name one of {listed}, as in org/x:Q8_0"):
        choose("org/x", MODELS, quant)


def test_with_no_quant_only_an_evident_choice_is_made():
    assert choose("x", ["a.gguf"], None) == "a.gguf"
    assert choose("x", ["a-F16.gguf", "a-Q8_0.gguf"], None) == "a-Q8_0.gguf"
    with pytest.raises(CheckpointError, match="no Q4_K_M or Q8_0; name one of F16, Q2_K"):
        choose("x", ["a-F16.gguf", "a-Q2_K.gguf"], None)
    with pytest.raises(CheckpointError, match=r"several.*a-Q4_K_M.gguf, b-Q4_K_M.gguf"):
        choose("x", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None)


def test_a_name_may_be_as_ollama_has_it():
    assert split_quant("hf.co/org/x-GGUF:Q8_0") == ("org/x-GGUF", "Q8_0")


def test_any_part_or_the_folder_names_a_split_file(target, tmp_path):
    first = convert(target, tmp_path / "F32/a.gguf", parts=3)
    parts = sorted(first.parent.iterdir())
    models = [find(str(name)) for name in (*parts, first.parent, tmp_path, f"{tmp_path}:f32")]
    for model in models:
        assert model.weight_files() == parts and model.shared_name == str(first)
        assert model.identity == models[0].identity


def test_a_missing_a_renamed_and_a_foreign_part_are_named(target, tmp_path):
    first = convert(target, tmp_path / "a.gguf", parts=3)
    renamed = (tmp_path / "a-00002-of-00003.gguf").rename(tmp_path / "b.gguf")
    with pytest.raises(CheckpointError, match=r"lacks a-00002-of-00003\.gguf"):
        find(str(first))
    with pytest.raises(CheckpointError, match=r"b\.gguf is part 2 of 3; keep the parts"):
        find(str(renamed))
    convert(target, tmp_path / "c.gguf", tensors={"output.weight": None}, parts=3)
    (tmp_path / "c-00002-of-00003.gguf").rename(tmp_path / "a-00002-of-00003.gguf")
    with pytest.raises(CheckpointError, match="its parts are not of one file"):
        find(str(first))


def test_a_file_is_known_by_its_content_and_not_by_its_name(target, drafter, tmp_path):
    path = convert(target, tmp_path / "a.gguf")
    blob = shutil.copy(path, tmp_path / "sha256:0123abcd")  # As Ollama has named its files.
    assert find(str(blob)).identity == find(str(path)).identity
    others = convert(drafter, tmp_path / "b.gguf"), convert(target, tmp_path / "c.gguf", Type.F16)
    models = [target, *(find(str(each)) for each in (path, *others))]
    assert len({model.identity["weights"] for model in models}) == 4


def test_a_folder_with_both_formats_means_safetensors_unless_it_has_a_quant(target, tmp_path):
    folder = shutil.copytree(target.folder, tmp_path / "both")
    path = convert(target, folder / "model-f32.gguf")
    assert find(str(folder)).identity == target.identity
    assert find(f"{folder}:F32").weight_files() == [path]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/absent.gguf", "there is no file"),
        ("{folder}:Q4_K_M", "has no GGUF model; name it without :Q4_K_M"),
        ("{folder}/config.json", "is not a GGUF file"),
    ],
)
def test_a_name_that_is_no_gguf_says_so(target, name, cause):
    with pytest.raises(CheckpointError, match=cause):
        find(name.format(folder=target.folder))


ASK = """
import json, sys
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.files import find

def answer(name):
    try:
        router = find(name.removesuffix("+weights"))
        worker = find(router.shared_name, router.revision)
        files = worker.weight_files() if name.endswith("+weights") else []
        assert router.identity == find(router.shared_name, router.revision).identity
        assert router.chat_templates() and not {"torch", "transformers"} & set(sys.modules)
        return {
            "name": router.shared_name,
            "weights": router.identity["weights"],
            "divisors": router.config.rope_scaling.get("divisors"),
            "files": [path.name for path in files],
        }
    except CheckpointError as error:
        return str(error)

print(json.dumps([answer(name) for name in sys.argv[1:]]))
"""
PARTS = [f"x-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
DIVISORS = list(range(1, 25))


@pytest.fixture(scope="module")
def repositories(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    long_header = {"general.description": "a" * 2_500_000}
    last = {"rope_freqs.weight": (np.array(DIVISORS, np.float32), Type.F32)}
    convert(target, root / "x-GGUF/x-Q4_K_M.gguf", fields=long_header, tensors=last)
    convert(target, root / "x-GGUF/Q8_0/x-Q8_0.gguf", Type.F16, parts=2)
    (root / "x-GGUF/mmproj-x-Q8_0.gguf").write_text("For pictures")
    shutil.copytree(root / "x-GGUF", root / "odd-GGUF")
    shutil.copy(target.folder / "config.json", root / "odd-GGUF")
    (root / "odd-GGUF/Q8_0" / PARTS[1]).unlink()
    whole = (root / "x-GGUF/x-Q4_K_M.gguf").read_bytes()
    (root / "odd-GGUF/x-Q2_K.gguf").write_bytes(whole[:-1000])
    return {f"org/{path.name}": path for path in root.iterdir()}


@pytest.fixture
def hub(repositories, tmp_path):
    with serving_hub("127.0.0.1", folders=repositories) as server:
        server.home = tmp_path
        yield server


def test_only_the_named_quant_is_downloaded_and_only_for_its_weights(hub):
    names = "org/x-GGUF", "org/x-GGUF:q8_0+weights", "org/x-GGUF:Q5_K_M"
    usual, split, unknown = answers = ask_in_process(hub, ASK, *names)
    assert (usual["name"], usual["divisors"]) == ("org/x-GGUF:Q4_K_M", DIVISORS)
    assert (split["name"], split["files"]) == ("org/x-GGUF:Q8_0", PARTS)
    assert usual["weights"] != split["weights"]
    assert "has no Q5_K_M; name one of Q8_0, Q4_K_M" in unknown
    assert [file for _, file in sorted(hub.downloads)] == PARTS

    assert ask_in_process(hub, ASK, *names, HF_HUB_OFFLINE="1") == answers
    emptied = {"HF_HUB_OFFLINE": "1", "TWINPOOL_CACHE": str(hub.home / "empty")}
    assert ask_in_process(hub, ASK, names[1], **emptied) == [split]


def test_a_header_serves_offline_before_any_download_and_from_a_mirror_without_ranges(hub):
    hub.has_ranges = False
    (answer,) = ask_in_process(hub, ASK, "org/x-GGUF:Q4_K_M")
    assert answer["divisors"] == DIVISORS and not list(hub.home.rglob("*.gguf"))
    names = "org/x-GGUF:Q4_K_M", "org/x-GGUF:Q8_0"
    same, other = ask_in_process(hub, ASK, *names, HF_HUB_OFFLINE="1")
    assert same == answer and f"has Q8_0/{PARTS[0]} yet to download" in other


def test_a_repositorys_faults_are_named_before_any_download(hub):
    names = "org/odd-GGUF", "org/odd-GGUF:Q8_0+weights", "org/odd-GGUF:Q2_K+weights"
    with_a_config, partial, cut = ask_in_process(hub, ASK, *names)
    assert with_a_config["name"] == "org/odd-GGUF:Q4_K_M"
    assert f"lacks Q8_0/{PARTS[1]}" in partial and "cut short" in cut
    assert list(hub.downloads) == [("org/odd-GGUF", "config.json")]
