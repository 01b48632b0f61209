"""Embedding and reranking, from a body to its reply, against sentence-transformers."""

import base64
import json
from pydoc_data.topics import topics

import msgspec
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from pooled import CONTEXT, TEXTS, save_embedder, save_reranker
from twinpool.checkpoint.config import CheckpointError
from twinpool.checkpoint.pooling.reading import find_pooled
from twinpool.engine.loader import Processor, pooled_storage
from twinpool.engine.pooling.loading import load_pooler
from twinpool.server.api.pooling import EmbeddingBody, RerankBody
from twinpool.server.errors import ApiError
from twinpool.server.text.inputs import InputEncoder

PASSAGES = ["Why?", *(text[: 40 + 90 * n] for n, text in enumerate([*topics.values()][:16]))]


class Served:
    def __init__(self, name, task="embed", precision="float32"):
        checkpoint, processor = (
            find_pooled(str(name), None, task),
            Processor.with_threads([(-1, -1)]),
        )
        storage, context = (
            pooled_storage(checkpoint, processor, precision),
            checkpoint.config.context,
        )
        assert storage.is_packed == (precision != "float32")
        self.pooler = load_pooler(checkpoint, storage, context, processor)
        self.encoder = InputEncoder(checkpoint, context)

    def ask(self, kind, together=False, **fields):
        inputs = (body := kind.parse(fields)).inputs(self.encoder)
        batches = [inputs] if together else [[each] for each in inputs]
        vectors = np.concatenate([self.pooler.run(batch) for batch in batches])
        return json.loads(msgspec.json.encode(body.reply("m", self.encoder, vectors, 0)))

    def embed(self, input, **fields):
        data = self.ask(EmbeddingBody, input=input, **fields)["data"]
        return np.array([each["embedding"] for each in data])

    def scores(self, query, documents, **fields):
        results = self.ask(RerankBody, query=query, documents=documents, **fields)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda x: x["index"])]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def their_scores(name, query, documents):
    pairs = [(query, each) for each in documents]
    return CrossEncoder(str(name), device="cpu").predict(pairs, activation_fn=torch.nn.Sigmoid())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), dense=True)


@pytest.fixture(scope="module")
def served(folder):
    return Served(folder)


@pytest.mark.parametrize(
    ("family", "mode", "settings"),
    [
        ("bert", "mean", {"dense": True}),
        ("bert", "max", {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}),
        ("xlm-roberta", "cls", {}),
        ("xlm-roberta", "lasttoken", {}),
        ("qwen3", "lasttoken", {}),
        ("qwen3", "mean", {}),
    ],
)
def test_embeddings_are_sentence_transformers_own(tmp_path, family, mode, settings):
    folder = save_embedder(tmp_path, family, mode, **settings)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(Served(folder).embed(TEXTS, together=True), expected, atol=2e-4)
    quantized = Served(folder, precision="int8")
    assert cosines(alone := quantized.embed(TEXTS), expected).min() > 0.995
    assert np.array_equal(quantized.embed(TEXTS, together=True), alone)


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_decoder_takes_a_long_input_in_chunks(tmp_path, mode):
    folder, text = save_embedder(tmp_path, "qwen3", mode, context=1200), topics["assert"][:1100]
    expected = SentenceTransformer(str(folder), device="cpu").encode([text])
    np.testing.assert_allclose(Served(folder).embed(text), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3"])
def test_scores_are_a_cross_encoders_own_even_of_a_pair_that_is_cut(tmp_path, family):
    folder = save_reranker(tmp_path, family)
    scores = Served(folder, "rerank").scores("Which?", TEXTS, truncate=True, together=True)
    np.testing.assert_allclose(scores, their_scores(folder, "Which?", TEXTS), atol=1e-4)


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embedders_agree_in_floats_and_in_int8(name):
    expected = SentenceTransformer(name, device="cpu").encode(PASSAGES)
    for precision, least in ("float32", 0.9999), ("int8", 0.995):
        ours = Served(name, precision=precision).embed(PASSAGES, truncate=True)
        assert cosines(ours, expected).min() > least
        np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-5)


def test_a_real_reranker_agrees_in_int8():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What does assert do?"
    ours = Served(name, "rerank", "int8").scores(query, PASSAGES, truncate=True)
    np.testing.assert_allclose(ours, their_scores(name, query, PASSAGES), atol=0.03)
    assert PASSAGES[np.argmax(ours)].startswith('The "assert"')


def test_every_form_of_input_and_output_has_the_same_vector(served, folder):
    theirs = SentenceTransformer(str(folder), device="cpu")
    (plain,), ids = served.embed(TEXTS[1]), theirs.tokenizer(TEXTS[1])["input_ids"]
    assert np.array_equal(served.embed(ids), [plain]) and np.array_equal(
        served.embed([ids]), [plain]
    )
    with pytest.raises(ApiError, match="token 100000"):
        served.embed([ids[0], 100_000, ids[-1]])
    (coded,) = served.embed(TEXTS[1], encoding_format="base64")
    assert np.array_equal(np.frombuffer(base64.b64decode(coded), "<f4"), plain)
    shorter = plain[:8] / np.linalg.norm(plain[:8])
    np.testing.assert_allclose(served.embed(TEXTS[1], dimensions=8), [shorter], atol=1e-6)


def test_an_input_that_is_too_long_is_refused_or_cut(served, folder):
    long = "word " * 5000
    for text in long, long[:CONTEXT]:
        with pytest.raises(ApiError, match=rf"is {CONTEXT} tokens, but input\.1 has"):
            served.embed(["A", text])
    expected = SentenceTransformer(str(folder), device="cpu").encode([long, long[:8]])
    cut = [*served.embed(long, truncate=True), *served.embed(long, truncate_prompt_tokens=10)]
    np.testing.assert_allclose(cut, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "input"),
        ({"input": [[5, 6]]}, "input.0 lacks this model's special tokens"),
        ({"input": "A", "dimensions": 41}, "only 40"),
        ({"input": "A", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, fields, named):
    with pytest.raises(ApiError, match=named):
        served.embed(**fields)


def test_a_reranking_is_best_first_and_as_long_as_was_asked(tmp_path):
    served = Served(save_reranker(tmp_path), "rerank")
    scores, documents = served.scores("Q", TEXTS[:4]), [{"text": each} for each in TEXTS[:4]]
    results = served.ask(RerankBody, query="Q", documents=documents, top_n=2)["results"]
    assert [each["relevance_score"] for each in results] == sorted(scores)[:-3:-1]
    assert [each["document"] for each in results] == [documents[x["index"]] for x in results]
    assert served.scores("Q", [TEXTS[1]], max_tokens_per_doc=3) == served.scores("Q", ["The"])


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("config.json", {"auto_map": {"AutoModel": "my.Model"}}, "code of its own"),
        ("config.json", {"model_type": "mpnet"}, "'mpnet'"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "--rerank-model"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("modules.json", [{"path": "", "type": "my.Module"}], "my.Module"),
    ],
)
def test_what_would_not_run_as_its_makers_define_it_is_refused(folder, file, change, said):
    before = (folder / file).read_text()
    changed = change if isinstance(change, list) else json.loads(before) | change
    (folder / file).write_text(json.dumps(changed))
    with pytest.raises(CheckpointError, match=said):
        try:
            find_pooled(str(folder), None, "embed")
        finally:
            (folder / file).write_text(before)
