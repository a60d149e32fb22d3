"""Prompt lengths, windows, and the end of the context."""

import numpy as np
import pytest

from pipeline import ContextOverflow, InvalidInput, StaticLLMPipeline
from pipeline.device.memory import Memory
from pipeline.serve.settings import parse_arguments
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    TOLERANCE,
    cold,
    error_against_transformers,
    load,
    logprob_error,
    outcome,
    random_ids,
    shapes_of,
)
from tests.support.recipes import RECIPES
from tests.support.reference import reference_logits


def test_every_split_into_calls_gives_the_same_logits(llm):
    ids = random_ids(CONTEXT)
    whole = llm.logits(ids)
    edges = [*shapes_of(llm).rows, FIRST_WINDOW]
    lengths = {1, *(n for edge in edges for n in (edge - 1, edge, edge + 1, 2 * edge))}
    for length in sorted(n for n in lengths if 0 < n <= CONTEXT):
        assert np.array_equal(llm.logits(ids[:length]), whole[:length]), length
        reply = cold(llm, ids[:length], max_new_tokens=1, **GREEDY)
        assert logprob_error(llm, reply, whole[length - 1 : length]) < 1e-5, length


@pytest.mark.parametrize("short_by", [1, 0])
def test_a_prompt_that_just_fits_is_answered(llm, tiny, short_by):
    prompt = random_ids(CONTEXT - short_by)
    reply = llm.generate(prompt, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (short_by + 1, "length")
    assert error_against_transformers(llm, tiny("llama").checkpoint, prompt, reply) < TOLERANCE


@pytest.mark.parametrize("method", ["generate", "stream", "logits"])
def test_a_longer_prompt_is_refused_before_any_inference(llm, calls, method):
    with pytest.raises(ContextOverflow, match=f"{CONTEXT + 1:,} tokens.*{CONTEXT:,}"):
        getattr(llm, method)(random_ids(CONTEXT + 1))
    assert not calls


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_reply_runs_into_the_last_learned_position(tiny, family):
    llm = StaticLLMPipeline(tiny(family).ir, "CPU")
    assert llm.max_context in RECIPES[family].tiny.values()
    prompt = random_ids(llm.max_context - 13)
    reply = llm.generate(prompt, **GREEDY)
    assert (len(reply.token_ids), reply.finish_reason) == (14, "length")
    assert error_against_transformers(llm, tiny(family).checkpoint, prompt, reply) < TOLERANCE


def test_a_context_smaller_than_a_call_works(tiny, llm):
    small = load(tiny("llama").ir, max_context=3)
    expected = llm.generate([5], max_new_tokens=3, **GREEDY)
    assert outcome(small.generate([5], **GREEDY)) == outcome(expected)


@pytest.fixture(scope="module")
def roomy(tiny):
    return tiny("llama", max_position_embeddings=2**17)


def test_a_long_prompt_crosses_windows_and_reports_progress(roomy):
    llm = StaticLLMPipeline(roomy.ir, "CPU")
    prompt, progress = random_ids(shapes_of(llm).windows[8] + 5), []
    reply = llm.generate(
        prompt, max_new_tokens=3, on_progress=lambda *step: progress.append(step), **GREEDY
    )
    expected = reference_logits(roomy.checkpoint, prompt + reply.token_ids[:-1])[-3:]
    assert logprob_error(llm, reply, expected) < TOLERANCE
    assert progress == sorted(set(progress))
    assert (progress[0], progress[-1]) == ((0, len(prompt)), (len(prompt), len(prompt)))


def test_the_default_context_follows_memory(roomy, monkeypatch):
    def context_with(megabytes, **options):
        monkeypatch.setattr(Memory, "now", lambda: Memory(megabytes << 20, megabytes << 20))
        return StaticLLMPipeline(roomy.ir, "CPU", **options).max_context

    contexts = [context_with(megabytes) for megabytes in (100, 503, 64_000)]
    assert 0 < contexts[0] < contexts[1] < contexts[2] < 2**17
    with pytest.raises(InvalidInput, match="for the KV cache"):
        context_with(16, max_context=2**17)


@pytest.mark.parametrize(
    ("line", "folder", "limit_file", "in_use"),
    [
        ("0::/pod/job", "pod", "memory.max", "anon"),
        ("4:memory:/hidden/from/here", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_memory_is_that_of_the_container(tmp_path, monkeypatch, line, folder, limit_file, in_use):
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n", "ascii")
    (tmp_path / folder / "job").mkdir(parents=True)
    (tmp_path / folder / "job" / limit_file).write_text("max\n", "ascii")
    (tmp_path / folder / limit_file).write_text(f"{512 << 20}\n", "ascii")
    (tmp_path / folder / "memory.stat").write_text(f"file 9\n{in_use} {412 << 20}\n", "ascii")
    monkeypatch.setattr("pipeline.device.memory._OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("pipeline.device.memory._GROUPS", tmp_path)
    assert Memory.now() == Memory(512 << 20, 100 << 20)
    assert parse_arguments([]).spare_cache_mb == 64


def test_kept_caches_give_way_to_the_running_one(tiny, monkeypatch):
    def two_blocks(_, graphs):
        return 2 * FIRST_WINDOW * sum(graphs.layer_bytes)

    monkeypatch.setattr(Memory, "for_caches", two_blocks)
    llm = load(tiny("llama").ir, spare_cache_mb=100)
    chat, short, long = (random_ids(length, length) for length in (100, 50, FIRST_WINDOW + 9))
    replies = [llm.generate(each, max_new_tokens=1) for each in (chat, short, chat, long, chat)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 99, 0, 0]
