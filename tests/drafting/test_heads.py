"""Draft heads: what they read of a model, what they compute, and their files."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from pipeline import InvalidInput, StaticLLMPipeline, UnsupportedModel
from pipeline.device.executor import Call, Part
from pipeline.device.tables import Tables
from pipeline.drafting import choice, head_file
from pipeline.drafting import head as head_module
from pipeline.drafting.drafter import Drafter
from pipeline.drafting.head import DraftHead, normalised
from pipeline.graph.draft_head import HeadShape
from pipeline.tuning.network import Network
from tests.engine.helpers import GREEDY, SAMPLED, cold, engine_of, load, outcome, random_ids
from tests.support.eagle3 import exported_head, torch_head

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL, HEAD = FIXTURES / "exported-2025", FIXTURES / "draft-head-v1.safetensors"
FLOATS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def error_of(found, expected):
    """Leaves out an offset, which no softmax sees."""
    return np.std(found - np.asarray(expected)) / np.std(np.asarray(expected))


def tables_of(llm):
    executor = engine_of(llm).executor
    return Tables(executor.graphs, executor.weights)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "granite", "opt", "phi3"])
@pytest.mark.slow
def test_the_features_are_the_hidden_states_of_transformers(tiny, family):
    reference, ids = AutoModelForCausalLM.from_pretrained(tiny(family).checkpoint), random_ids(12)
    with torch.no_grad():
        states = [each[0] for each in reference(torch.tensor([ids]), output_hidden_states=True)[-1]]
    with load(tiny(family).ir) as llm:
        executor = engine_of(llm).executor
        executor.tap(range(len(states)))
        executor.run(Call([Part(executor.new_cache(256), ids, 2)], executor.shapes.rows[-1], 12))
        list(executor.logits([10, 11]))
        *inputs, final = np.split(executor.features(slice(12)), len(states), axis=1)
    assert max(map(error_of, inputs, states[:-1], strict=True)) < 0.02
    assert error_of(final[10:], states[-1][10:]) < 0.02
    assert not final[:10].any()


@pytest.mark.parametrize("weights", ["fp32", "fp16", "int8"])
def test_rows_of_the_tables_are_read_in_any_format(tiny, weights):
    exported, ids = tiny("llama", weights), np.array([511, 0, 7])
    reference = AutoModelForCausalLM.from_pretrained(exported.checkpoint).requires_grad_(False)
    with load(exported.ir) as llm:
        tables = tables_of(llm)
        assert error_of(tables.input_rows(ids), reference.model.embed_tokens.weight[ids]) < 0.01
        assert error_of(tables.output_rows(ids), reference.lm_head.weight[ids]) < 0.01


def test_our_head_computes_what_was_fitted_beyond_its_window_and_after_wrong_drafts(tiny):
    torch.manual_seed(0)
    shape, ids = HeadShape(64, 2, 512, (0, 1, 2), 4, 2, 16, 16, 1e-6), np.arange(5, 205, 2)
    tokens, features = random_ids(48), np.random.default_rng(0).normal(size=(44, 192)).astype("f4")
    with load(tiny("llama").ir) as llm, torch.no_grad():
        tables = tables_of(llm)
        output = torch.from_numpy(tables.output_rows(ids))
        network = Network(shape, output, torch.randn(64), 0.5 + torch.rand(64))
        for gain in network.gains.values():
            gain += torch.randn(64) / 4
        for name in ("query", "key", "attended"):
            network.matrices[name] *= 3  # so that a wrong mask or position shows
        tensors = network.tensors() | {"token_ids": ids}
        tensors |= {"feature_mean": np.float32(0.5), "feature_scale": np.float32(2)}
        given = torch.from_numpy((normalised(features, 3) - 0.5) * 2)
        embeddings = torch.from_numpy(tables.output_rows(np.array(tokens[1:])))
        drafts = network(given[None], embeddings[None], torch.zeros(1, 44), 3)
        expected = [each[0] @ network.output.T + network.bias for each in drafts]

        weights = head_file.HeadWeights(shape, tensors)
        chain = DraftHead("", lambda: weights, tables, FLOATS).new_chain()
        for row in range(0, 44, 4):
            found = [chain.first(tokens[: row + 2], features[: row + 1]).copy()]
            found += [chain.next(token).copy() for token in tokens[row + 2 : row + 4]]
            for step, logits in enumerate(found):
                assert error_of(logits, expected[step][row >> step]) < 0.03, (row, step)
            chain.next(3)


def test_an_eagle3_head_computes_what_its_torch_form_does(tiny):
    reference = AutoModelForCausalLM.from_pretrained(tiny("llama").checkpoint)
    head, tokens = torch_head().requires_grad_(False), random_ids(23)
    head.model.embed_tokens = reference.model.embed_tokens.requires_grad_(False)
    features, outputs = torch.randn(1, 20, 192, generator=torch.Generator().manual_seed(1)), []
    head.model.midlayer.register_forward_hook(lambda *call: outputs.append(call[-1][:, -1:]))
    steps = [head(torch.tensor([tokens[1:21]]), features, use_cache=True)]
    for token in tokens[21:]:
        cache = steps[-1].past_key_values
        steps.append(head(torch.tensor([[token]]), outputs[-1], past_key_values=cache))

    with load(tiny("llama").ir, draft=exported_head() / "ir", properties=FLOATS) as llm:
        predictor = engine_of(llm).sources.predictor
        chain = predictor.new_chain()
        found = [chain.first(tokens[:21], features[0].numpy()).copy()]
        found += [chain.next(token).copy() for token in tokens[21:]]
        assert llm.draft == "the EAGLE-3 head ir"
        assert predictor.token_ids.tolist() == list(range(5, 305, 3))
    for logits, step in zip(found, steps, strict=True):
        assert error_of(logits, step.logits[0, -1]) < 0.03


@pytest.mark.parametrize(
    ("weights", "options"),
    [(None, GREEDY), (None, SAMPLED), ("int8", GREEDY), ("int4", SAMPLED)],
    ids=["ours, greedy", "ours, seeded", "EAGLE-3, int8", "EAGLE-3, int4"],
)
@pytest.mark.slow
def test_a_head_changes_no_reply_alone_in_a_later_turn_or_in_a_batch(tiny, weights, options):
    model, head = (tiny("llama", weights).ir, exported_head() / "ir") if weights else (MODEL, HEAD)
    prompts, options = [random_ids(n, n) for n in (1, 7, 150)], options | {"max_new_tokens": 40}
    with (
        load(model, draft=head, max_context=256) as llm,
        load(model, speculate=False, max_context=256) as plain,
    ):
        expected = [outcome(cold(plain, prompt, **options)) for prompt in prompts]
        assert [outcome(llm.generate(prompt, **options)) for prompt in prompts] == expected
        turn = prompts[2] + expected[2][0] + [9]
        assert outcome(llm.generate(turn, **options)) == outcome(cold(plain, turn, **options))
        assert list(map(outcome, llm.generate_many(prompts, **options))) == expected
        assert engine_of(llm).sources.timings


def test_a_head_of_format_1_still_guesses_well(monkeypatch):
    guessed, first = {}, head_module._Chain.first

    def watched(chain, token_ids, features):
        logits = first(chain, token_ids, features)
        guessed[tuple(token_ids)] = int(chain._layer.token_ids[logits.argmax()])
        return logits

    monkeypatch.setattr(head_module._Chain, "first", watched)
    monkeypatch.setattr(Drafter, "_asks", lambda drafter, drafts, depth, *others: not depth)
    hits = []
    with load(MODEL, draft=HEAD) as llm:
        for text in ("Where was", "Name the", "Sing", "One more"):
            prompt = llm.encode([{"role": "user", "content": text}])
            guessed.clear()
            ids = prompt + llm.generate(prompt, max_new_tokens=50, **GREEDY).token_ids
            hits += [ids[len(before)] == token for before, token in guessed.items()]
    assert np.mean(hits) > 0.15  # of 512 tokens, in the text of a random model


def test_using_a_head_needs_no_torch():
    program = f"""
import sys
from pipeline import StaticLLMPipeline

llm = StaticLLMPipeline({str(MODEL)!r}, "CPU", draft={str(HEAD)!r})
llm.generate("the", max_new_tokens=30, ignore_eos=True, temperature=0)
print(bool(llm._driver._engine.sources.timings), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True False\n"


def test_the_default_model_has_a_small_head_that_says_how_it_was_made():
    (file,) = choice._SHIPPED.glob("*.safetensors")
    made_with = head_file.read(file).made_with
    assert file.stat().st_size <= 15e6
    assert made_with["model"] == "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert {"seed", "minutes"} <= made_with.keys()


def test_a_head_on_disk_serves_only_its_own_model(tiny, tmp_path, monkeypatch):
    head = head_file.read(HEAD)
    monkeypatch.setattr(choice, "_SHIPPED", tmp_path)
    noise = np.random.default_rng(0).permuted(head.tensors["signature"], axis=1)
    for change, expected in ((0.01, "its built-in draft head"), (0.2, None)):
        signature = {"signature": head.tensors["signature"] + change * noise}
        head_file.write(tmp_path / "a.safetensors", replace(head, tensors=head.tensors | signature))
        assert StaticLLMPipeline(MODEL, "CPU").draft == expected
    assert StaticLLMPipeline(MODEL, "CPU", draft=tmp_path / "a.safetensors").draft
    with pytest.raises(InvalidInput, match="fitted to another model"):
        load(tiny("llama").ir, draft=HEAD)


def test_a_damaged_head_in_the_cache_is_passed_over(tmp_path):
    for name, content in (("good", HEAD.read_bytes()), ("newer", b"\0" * 99)):
        (folder := tmp_path / choice.HEADS / name).mkdir(parents=True)
        (folder / choice.HEAD_FILE).write_bytes(content)
    assert StaticLLMPipeline(MODEL, "CPU", cache_dir=tmp_path).draft == "its tuned draft head"


def test_a_head_that_cannot_be_compiled_leaves_the_reply_and_says_so_once(tmp_path, caplog):
    head = head_file.read(HEAD)
    (folder := tmp_path / choice.HEADS / "broken").mkdir(parents=True)
    del head.tensors["key"]
    head_file.write(folder / choice.HEAD_FILE, head)
    llm = StaticLLMPipeline(MODEL, "CPU", cache_dir=tmp_path)
    for _ in range(2):
        assert len(llm.generate("the", max_new_tokens=9, **GREEDY).token_ids) == 9
    assert caplog.text.count("Going on without") == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, metadata: metadata.update(version="2"), "version 2.*upgrade"),
        (lambda tensors, metadata: metadata.clear(), "not a draft head"),
        (lambda tensors, metadata: metadata.update(shape="[]"), "damaged"),
        (lambda tensors, metadata: tensors.pop("key"), "do not make up"),
        (
            lambda tensors, metadata: tensors.update(up=tensors["up"][:, :3].copy()),
            "do not make up",
        ),
        (lambda tensors, metadata: tensors.update(token_ids=tensors["token_ids"] + 9), "do not"),
    ],
)
def test_a_file_that_is_no_head_is_refused(tmp_path, damage, message):
    with safe_open(HEAD, "numpy") as file:
        tensors, metadata = load_file(HEAD), file.metadata()
    damage(tensors, metadata)
    save_file(tensors, tmp_path / "head", metadata)
    with pytest.raises(InvalidInput, match=message):
        StaticLLMPipeline(MODEL, "CPU", draft=tmp_path / "head")


def test_an_eagle3_head_that_cannot_be_used_says_why(tiny, tmp_path):
    with pytest.raises(InvalidInput, match="optimum-cli export"):
        load(tiny("llama").ir, draft=exported_head() / "checkpoint")
    with pytest.raises(InvalidInput, match="another model's"):
        StaticLLMPipeline(MODEL, "CPU", draft=exported_head() / "ir")
    config = shutil.copytree(exported_head() / "ir", tmp_path / "ir") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"head_dim": 16}), "utf-8")
    with pytest.raises(UnsupportedModel, match="not an EAGLE-3 head of a kind"):
        load(tiny("llama").ir, draft=config.parent)
