"""RETRO in the engine: against its torch form, causal, exact, saved, and on the NPU's profile."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

import kvcopy
from pipeline import InvalidInput, StaticLLMPipeline
from pipeline.device.kv_cache import Neighbours
from pipeline.device.retro import Contexts
from pipeline.graph.spec import RetroShape
from pipeline.tuning.retro_network import RetroNetwork, layers_for
from tests.engine.helpers import (
    GREEDY,
    SAMPLED,
    TOLERANCE,
    cold,
    engine_of,
    load,
    outcome,
    random_ids,
)
from tests.npu import helpers as npu
from tests.retrieval.helpers import CHUNK, documents, write_folder
from tests.serve.running import running
from tests.support.models import tiny_encoder

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama", num_hidden_layers=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("retrieval") / "mes données"


@pytest.fixture(scope="module")
def network(model, folder):
    return write_folder(folder, model.ir, tiny_encoder())


@pytest.fixture(scope="module")
def llm(model, folder, network):
    with load(model.ir, retrieval=folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def ids(llm):
    return llm.encode(documents(6)["notes/5.txt"])[: 12 * CHUNK]


def torch_logits(llm, checkpoint, network, ids):
    found = [engine_of(llm).retriever.find(ids[n : n + CHUNK]) for n in range(0, len(ids), CHUNK)]
    model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    with network.reading(
        model, torch.tensor(np.stack([each.tokens for each in found])).long()[None]
    ):
        return model(torch.tensor([ids])).logits[0].numpy()


def test_the_layers_have_the_sizes_of_megatron_cores():
    def count(*modules):
        return sum(each.numel() for module in modules for each in module.parameters())

    shape = RetroShape(
        16, 100, layers_for(12), width=16, heads=4, neighbours=2, chunk=4, retrieved=8
    )
    network = RetroNetwork(shape)
    first, (reading, other) = network.decoder[0], network.encoder
    assert (shape.layers[0], count(first.attention, network.encoder)) == (6, 8768)
    assert (count(reading.cross), count(reading.cross_norm), other.cross) == (1088, 32, None)

    stream, neighbours = torch.randn(2, 32, 16), torch.randint(100, (2, 8, 2, 8))
    context = network.encode(stream, neighbours)
    assert (len(shape.ends(0, 32)), first.shift) == (8, 3)
    assert (first.attend(stream, context).shape, context.shape) == ((4, 16, 16), (16, 16, 16))
    assert first(stream, context).any(2).tolist() == [[False] * 3 + [True] * 29] * 2


def test_logits_are_those_of_the_torch_model(llm, model, network, ids):
    found = llm.logits(ids)
    assert np.abs(found - torch_logits(llm, model.checkpoint, network, ids)).max() < TOLERANCE
    with load(model.ir) as base:
        assert np.abs(found - base.logits(ids)).max() > 5 * TOLERANCE


@pytest.mark.parametrize("family", ["mistral", "phi3", "qwen2", "qwen3"])
@pytest.mark.slow
def test_each_family_has_the_cross_attention_where_torch_has(tiny, tmp_path, family):
    network, ids = write_folder(tmp_path, tiny(family).ir, tiny_encoder()), random_ids(5 * CHUNK)
    with load(tiny(family).ir, retrieval=tmp_path, max_context=256) as llm:
        expected = torch_logits(llm, tiny(family).checkpoint, network, ids)
        assert np.abs(llm.logits(ids) - expected).max() < TOLERANCE


@pytest.mark.parametrize("position", [3 * CHUNK - 1, 3 * CHUNK, 3 * CHUNK + 3])
def test_a_later_token_changes_no_earlier_logit(llm, ids, position):
    changed = [*ids[:position], ids[position] + 1, *ids[position + 1 :]]
    differs = (llm.logits(changed) != llm.logits(ids)).any(axis=1)
    assert differs.argmax() == position


def test_a_chunks_neighbours_are_first_seen_by_its_last_token(llm, ids, monkeypatch):
    expected, retriever = llm.logits(ids), engine_of(llm).retriever
    find, other = retriever.find, Neighbours((0, 0), np.full((2, 2 * CHUNK), 9))
    fourth = ids[3 * CHUNK : 4 * CHUNK]
    monkeypatch.setattr(retriever, "find", lambda chunk: other if chunk == fourth else find(chunk))
    assert (llm.logits(ids) != expected).any(axis=1).argmax() == 4 * CHUNK - 1
    llm.reset()


@pytest.mark.parametrize("weights", ["fp32", "int8"])
@pytest.mark.slow
def test_gated_off_the_logits_are_the_base_models_bit_for_bit(tiny, tmp_path, weights):
    model, ids = tiny("llama", weights).ir, random_ids(70)
    write_folder(tmp_path, model, tiny_encoder(), gate=0)
    with load(model, retrieval=tmp_path) as gated, load(model) as base:
        np.testing.assert_array_equal(gated.logits(ids), base.logits(ids))


@pytest.mark.slow
def test_a_reply_is_the_same_by_prefill_decode_drafts_and_in_a_batch(llm, model, folder, ids):
    options = SAMPLED | {"max_new_tokens": 40, "logit_bias": {7: 9, 8: 9}}
    prompts = [ids[:length] for length in (3, CHUNK - 1, CHUNK, 29)] + [ids[:40:-1]]
    with load(model.ir, retrieval=folder, speculate=False, prefill_rows=8) as plain:
        expected = [cold(plain, prompt, **options) for prompt in prompts]
    drafted = [llm.generate(prompt, **options) for prompt in prompts]
    assert sum(reply.steps for reply in drafted) < sum(reply.steps for reply in expected)
    llm.reset()
    for replies in drafted, llm.generate_many(prompts, **options):
        assert [(*outcome(r), r.passages) for r in replies] == [
            (*outcome(r), r.passages) for r in expected
        ]
    whole = llm.generate(prompts[3] + expected[3].token_ids, max_new_tokens=0, prompt_logprobs=3)
    assert whole.prompt_logprobs[-40:] == expected[3].logprobs


def test_each_chunk_is_encoded_once_and_arrives_through_kvcopy(llm, ids):
    llm.reset()
    encoded, copied, encode, run = [], [], Contexts._encoded, kvcopy.Plan.run

    def counting(contexts, chunk):
        with patch.object(kvcopy.Plan, "run", lambda plan: copied.append(run(plan))):
            encoded.append(chunk)
            return encode(contexts, chunk)

    with patch.object(Contexts, "_encoded", counting):
        llm.generate(ids[: 2 * CHUNK + 1], max_new_tokens=4 * CHUNK, **GREEDY)
    assert (len(encoded), copied) == (6, [kvcopy.backend()] * 6)


def test_a_reply_names_the_passages_that_it_read(llm):
    name, text = next(iter(documents(4).items()))
    prompt = llm.encode(text)[: 3 * CHUNK + 2]
    reply = llm.generate(prompt, max_new_tokens=2, **GREEDY)
    assert len(reply.passages) == 2
    assert reply.passages[0].document == name
    assert reply.passages[0].text == llm.decode(llm.encode(text)[2 * CHUNK : 4 * CHUNK])
    assert llm.generate(prompt[:3], max_new_tokens=2).passages == ()


@pytest.mark.slow
def test_forced_tokens_at_a_replys_end_name_no_more_passages(llm, model, folder, ids):
    properties = {"a": {"type": "boolean"}, "b": {"const": "one two three four five six " * 3}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    with load(model.ir, retrieval=folder, speculate=False) as plain:
        found, expected = (
            each.generate(ids[:20], json_schema=schema, temperature=0) for each in (llm, plain)
        )
    assert found.passages == expected.passages != ()


def test_reused_and_saved_caches_keep_their_neighbours(llm, model, ids, tmp_path, monkeypatch):
    options = GREEDY | {"max_new_tokens": 3}
    expected = [cold(llm, prompt, **options) for prompt in (ids[:43], ids[:27])]
    cold(llm, ids[:42], max_new_tokens=1)
    llm.save(tmp_path / "saved")
    llm.reset()
    monkeypatch.delattr(type(engine_of(llm).retriever), "find")
    assert llm.restore(tmp_path / "saved").cache_used
    for prompt, cached, wanted in zip((ids[:43], ids[:27]), (42, 26), expected, strict=True):
        reply = llm.generate(prompt, **options)
        assert (reply.cached_tokens, outcome(reply), reply.passages) == (
            cached,
            outcome(wanted),
            wanted.passages,
        )
    with load(model.ir) as base:
        assert "other retrieval" in base.restore(tmp_path / "saved").reason


@pytest.mark.parametrize("device", ["NPU", "NPU+CPU"])
@pytest.mark.slow
def test_the_npus_profile_follows_the_cpu(llm, model, folder, ids, device):
    with npu.load(model.ir, device, retrieval=folder) as ours:
        assert npu.logit_error(ours.logits(ids), llm.logits(ids)) < 0.02
        prompts = [ids[start : start + length] for start, length in enumerate((2, 7, 8, 15, 9, 11))]
        options = GREEDY | {"max_new_tokens": 12, "logit_bias": {67: 100}}
        pairs = zip(*(each.generate_many(prompts, **options) for each in (ours, llm)), strict=True)
        for found, expected in pairs:
            scores = ([entry.chosen.logprob for entry in r.logprobs] for r in (found, expected))
            np.testing.assert_allclose(*scores, atol=0.1)
            assert found.passages == expected.passages


@pytest.mark.slow
def test_the_server_names_the_passages(llm, model, folder, ids, tmp_path):
    expected = llm.generate(ids[:20], max_new_tokens=2, temperature=0).cited["passages"]
    with running(model.ir, tmp_path, "--retrieval", folder) as server:
        assert (
            server.complete(ids[:20], max_tokens=2, temperature=0).choices[0].passages == expected
        )
        *_, last = server.chat(max_tokens=2, stream=True)
        assert last.choices[0].passages
        prompt = {"model": "any", "prompt": llm.decode(ids[:30]), "stream": False}
        assert server.http.post(
            "/api/generate", json=prompt | {"options": {"num_predict": 2}}
        ).json()["passages"]
        response = server.client.responses.create(
            model="any", input=prompt["prompt"], max_output_tokens=16
        )
        assert response.passages
        refused = server.http.post("/v1/embeddings", json={"input": "a"})
        assert (refused.status_code, "--embedding-model" in refused.text) == (400, True)


@pytest.mark.parametrize(
    "file", ["layers.safetensors", "passages.json", "chunks.npy", "index.usearch"]
)
@pytest.mark.slow
def test_a_file_that_is_cut_short_is_named(model, folder, network, tmp_path, file):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / file).write_bytes((content := (copy / file).read_bytes())[: len(content) // 2])
    with pytest.raises(InvalidInput, match=f"{file} is damaged"):
        load(model.ir, retrieval=copy)


@pytest.mark.slow
def test_another_model_embedder_or_version_is_refused(tiny, model, folder, network, tmp_path):
    with pytest.raises(InvalidInput, match="is another model"):
        load(tiny("llama").ir, retrieval=folder)
    with pytest.raises(InvalidInput, match="result of static-llm retrofit"):
        load(model.ir, retrieval=tmp_path)
    copy = shutil.copytree(folder, tmp_path / "copy")
    described = json.loads((copy / "passages.json").read_bytes())
    (copy / "passages.json").write_text(
        json.dumps(described | {"probe": described["probe"][::-1]}), "utf-8"
    )
    with pytest.raises(InvalidInput, match="no longer the model"):
        load(model.ir, retrieval=copy)
    with safe_open(file := folder / "layers.safetensors", "numpy") as opened:
        metadata, tensors = opened.metadata(), load_file(file)
    save_file(
        tensors | {"signature": tensors["signature"][::-1].copy()}, copy / file.name, metadata
    )
    with pytest.raises(InvalidInput, match="is another model"):
        load(model.ir, retrieval=copy)
    save_file(tensors, copy / file.name, metadata | {"version": "2"})
    with pytest.raises(InvalidInput, match=r"version 2.*upgrade"):
        load(model.ir, retrieval=copy)


@pytest.mark.slow
def test_version_1_opens():
    folder = FIXTURES / "retrieval-v1"
    expected = np.load(folder / "reference.npz")
    with StaticLLMPipeline(FIXTURES / "exported-2025", "CPU", retrieval=folder) as llm:
        assert np.abs(llm.logits(expected["token_ids"]) - expected["logits"]).max() < TOLERANCE
