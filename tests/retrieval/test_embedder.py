"""Embeddings, against sentence-transformers."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import ollama
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from pipeline import DeviceUnavailable, Embedder, InvalidInput, UnsupportedModel
from pipeline.api import DiskCache, unit_length
from pipeline.device.encoder import pack
from pipeline.tuning.retrofit import DEFAULT_EMBEDDER
from tests.npu.helpers import LABEL
from tests.serve.running import running
from tests.support.checkpoints import CORPUS
from tests.support.models import tiny_encoder

WORDS = [word for word in CORPUS.split() if word.isascii() and word.isalpha()]
TEXTS = ["", *(" ".join(Random(n).choices(WORDS, k=n)) for n in (1, 2, 7, 30, 31, 64, 90, 98, 5))]


@pytest.fixture(scope="module")
def embedder():
    with Embedder(tiny_encoder(), "CPU") as embedder:
        yield embedder


def reference(model, texts):
    return SentenceTransformer(str(model), device="cpu").encode(texts)


@pytest.mark.parametrize(
    ("model_type", "pooling", "normalised"),
    [
        ("bert", "mean", True),
        pytest.param(
            "xlm-roberta", ["cls", "max", "mean_sqrt_len_tokens"], False, marks=pytest.mark.slow
        ),
        pytest.param("mpnet", ["weightedmean", "lasttoken"], True, marks=pytest.mark.slow),
    ],
)
def test_vectors_are_those_of_sentence_transformers(model_type, pooling, normalised):
    model = tiny_encoder(model_type, pooling, normalised)
    found, expected = Embedder(model, "CPU").embed(TEXTS), reference(model, TEXTS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.slow
def test_a_real_model_from_the_hub():
    texts = ["Hello", "  Ünïcode, 你好 and [SEP] ", CORPUS, "x" * 300, "How far is Lima?" * 90]
    found = Embedder(DEFAULT_EMBEDDER, "CPU").embed(texts, truncate=True)
    assert (found * reference(DEFAULT_EMBEDDER, texts)).sum(axis=1).min() >= 0.999
    assert Embedder(DEFAULT_EMBEDDER, "CPU", download=False).size == 384
    cache = DiskCache(None)
    (row,) = (each.described() for each in cache.holdings() if each.name == DEFAULT_EMBEDDER)
    assert (row["kind"], min(row["file_bytes"], row["cache_bytes"]) > 4e7) == ("embedding", True)
    assert cache.find_model(DEFAULT_EMBEDDER) is None


def test_a_text_is_not_affected_by_those_beside_it_or_by_other_threads(embedder):
    with ThreadPoolExecutor(4) as pool:
        alone = np.concatenate(list(pool.map(lambda text: embedder.embed([text]), TEXTS)))
    np.testing.assert_allclose(embedder.embed(iter(TEXTS * 9))[-len(TEXTS) :], alone, atol=1e-4)
    assert embedder.embed([]).shape == (0, 32)


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 600), max_size=60))
def test_every_text_is_packed_once_and_fits(lengths):
    calls = list(pack(lengths))
    assert sorted(index for _, indices in calls for index in indices) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in indices) <= rows for rows, indices in calls)
    assert sum(rows for rows, _ in calls) <= 2 * sum(lengths) + 256


def test_a_long_text_is_refused_unless_it_may_be_truncated(embedder):
    long = " ".join(WORDS[:1] * 99)
    with pytest.raises(InvalidInput, match=r"Text 1 has 99 tokens.*takes 98"):
        embedder.embed(["short", long])
    found = embedder.embed([long], truncate=True)
    np.testing.assert_allclose(found, reference(tiny_encoder(), [long]), atol=0.005)


@pytest.mark.parametrize("texts", ["one text", None, [1], [b"bytes"], ["a" * 5_000_000]], ids=type)
def test_what_is_no_list_of_texts_is_refused(embedder, texts):
    with pytest.raises(InvalidInput):
        embedder.embed(texts)


@pytest.mark.parametrize("ids", [[[10**7]], [[-1]], [1, 2], ["hello"], [[]]])
def test_what_are_no_token_ids_is_refused(embedder, ids):
    with pytest.raises(InvalidInput, match="token ids"):
        embedder.embed_ids(ids)


def test_a_models_own_prompt_and_shorter_vectors_are_kept(tmp_path):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "model")
    file = folder / "config_sentence_transformers.json"
    own = {"truncate_dim": 8, "prompts": {"query": f"{WORDS[3]} "}, "default_prompt_name": "query"}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | own), "utf-8")
    found = Embedder(folder, "CPU").embed(TEXTS[:5])
    np.testing.assert_allclose(found, reference(folder, TEXTS[:5]), atol=0.005)


def test_models_that_would_come_out_wrong_are_refused(tiny, tmp_path):
    with pytest.raises(UnsupportedModel, match="not a sentence-transformers model"):
        Embedder(tiny("llama").checkpoint)
    folder = shutil.copytree(tiny_encoder(), tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_bytes())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "a.Dense"}]), "utf-8")
    with pytest.raises(UnsupportedModel, match="Dense"):
        Embedder(folder)


def test_the_check_notices_texts_that_are_packed_wrongly(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.graph.packing._first_position", lambda indices: None)
    with pytest.raises(UnsupportedModel, match="cosine"):
        Embedder(tiny_encoder(), "CPU", cache_dir=tmp_path)


@pytest.mark.slow
def test_it_runs_through_the_npus_plugin(embedder):
    on_cpu = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU"}
    npu = Embedder(tiny_encoder(), "NPU", properties=on_cpu)
    assert npu.device == LABEL
    assert (npu.embed(TEXTS) * embedder.embed(TEXTS)).sum(axis=1).min() > 0.999
    with pytest.raises(DeviceUnavailable, match="XPU"):
        Embedder(tiny_encoder(), "NPU", properties=on_cpu | {"NPUW_DEVICES": "XPU"})


@pytest.mark.slow
def test_the_server_embeds_for_both_clients(embedder, tiny, tmp_path):
    expected, long = embedder.embed(TEXTS[1:4]), " ".join(WORDS[:1] * 99)
    with running(tiny("llama").ir, tmp_path, "--embedding-model", tiny_encoder()) as server:
        answer = server.client.embeddings.create(model="any", input=TEXTS[1:4])
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-6)
        assert answer.usage.prompt_tokens == 1 + 2 + 7 + 3 * 2
        floats, packed = (
            server.http.post("/v1/embeddings", json={"input": "a", "encoding_format": kind}).json()
            for kind in ("float", "base64")
        )
        decoded = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
        assert decoded.tolist() == floats["data"][0]["embedding"]
        for wrong in (
            {"input": long},
            {"input": []},
            {"input": [[1]]},
            {"input": "a", "dimensions": 3},
        ):
            with pytest.raises(openai.BadRequestError):
                server.client.embeddings.create(model="any", **wrong)

        with ollama.Client(server.url, trust_env=False) as client:
            found = client.embed("any", TEXTS[1:4]).embeddings
            np.testing.assert_allclose(found, unit_length(expected), atol=1e-6)
            assert len(client.embed("any", long, truncate=True).embeddings) == 1
            with pytest.raises(ollama.ResponseError, match="99 tokens"):
                client.embed("any", long)
