"""What is compiled, how rows reach the cache, and what is kept in memory and on disk."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
import openvino as ov
import pytest

import kvcopy
from pipeline import ModelUnavailable, StorageError
from pipeline.device import block_attention
from pipeline.device.kv_cache import LayerCache
from pipeline.device.stages import Stage
from pipeline.store import Store
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cached_arrays,
    cold,
    load,
    outcome,
    random_ids,
    shapes_of,
)
from tests.engine.variants import nodes

PROMPT = random_ids(FIRST_WINDOW - 40)
ACROSS_A_WINDOW = GREEDY | {"max_new_tokens": 50}
SHORT = GREEDY | {"max_new_tokens": 4}


def test_every_dimension_of_every_compiled_model_is_fixed(tiny, monkeypatch):
    llm, names, compile_model = load(tiny("llama").ir), [], ov.Core.compile_model

    def checking(core, model, *arguments):
        bodies = [node.get_function() for node in nodes(model, "Loop")]
        ports = [
            port
            for graph in (model, *bodies)
            for node in graph.get_ops()
            for port in node.outputs()
        ]
        compiled = compile_model(core, model, *arguments)
        ports += [
            port for node in compiled.get_runtime_model().get_ops() for port in node.outputs()
        ]
        assert all(port.get_partial_shape().is_static for port in ports)
        assert not compiled.create_infer_request().query_state()
        names.append((model.get_friendly_name(), len(bodies)))
        return compiled

    monkeypatch.setattr(ov.Core, "compile_model", checking)
    # Another builder, so that no model is taken over from an earlier test.
    monkeypatch.setattr(block_attention, "span_model", partial(block_attention.span_model))
    llm.generate(PROMPT, **ACROSS_A_WINDOW)
    shapes = shapes_of(llm)
    stages = {("stage", len(rows)) for rows in (shapes.rows, shapes.head_rows)}
    assert set(names) == {*stages, ("attention", 0)}


def test_another_window_or_conversation_loads_no_weights_and_writes_nothing(
    tiny, tmp_path, monkeypatch
):
    llm = load(tiny("llama").ir, cache_dir=tmp_path, spare_cache_mb=1)
    llm.generate([5], **SHORT)
    files = set(tmp_path.rglob("*"))
    monkeypatch.delattr(Stage, "compile")
    for length in (CONTEXT - 9, 9, FIRST_WINDOW - 2):
        llm.generate(random_ids(length, seed=length), **SHORT)
    assert set(tmp_path.rglob("*")) == files


def test_attention_reads_only_the_blocks_that_it_can_see(tiny, monkeypatch):
    read, inputs = set(), LayerCache.inputs

    def recording(layer, first, blocks, five_axes):
        read.update(range(first, first + blocks))
        return inputs(layer, first, blocks, five_axes)

    monkeypatch.setattr(LayerCache, "inputs", recording)
    for family, length, blocks in [
        ("llama", 9, {0}),
        ("llama", 300, {0, 1}),
        ("mistral", 300, {1}),
    ]:
        stream = load(tiny(family).ir, speculate=False).stream(random_ids(length), **SHORT)
        next(stream), next(stream)
        read.clear()
        next(stream)
        assert read == blocks


def test_no_row_enters_the_cache_but_through_kvcopy(llm, monkeypatch):
    monkeypatch.setattr(kvcopy.Plan, "run", lambda *arguments, **named: None)
    llm.generate(PROMPT, **ACROSS_A_WINDOW)
    assert llm.kv_layout().tokens > FIRST_WINDOW
    assert not any(array.any() for array in cached_arrays(llm))


def test_both_copy_back_ends_give_the_same_reply(tiny, llm, monkeypatch):
    expected = llm.generate(PROMPT, **ACROSS_A_WINDOW)
    paths, run = set(), kvcopy.Plan.run
    monkeypatch.setattr(kvcopy.Plan, "run", lambda *arguments: paths.add(run(*arguments)))
    monkeypatch.setenv("KVCOPY_BACKEND", "copy_to")
    assert outcome(load(tiny("llama").ir).generate(PROMPT, **ACROSS_A_WINDOW)) == outcome(expected)
    assert paths == {"copy_to"}


@pytest.mark.slow
def test_the_disk_cache_is_hit_unless_something_changed(tiny, plain, tmp_path, caplog):
    folder, ir = tmp_path / "mon caché", shutil.copytree(tiny("llama").ir, tmp_path / "modèle 1")
    expected = outcome(cold(plain, [5, 6], **SHORT))
    time.sleep(0.1)  # a file that has only just been written is known by another key

    def run():
        caplog.clear()
        with caplog.at_level(logging.INFO, "pipeline"), load(ir, cache_dir=folder) as llm:
            return outcome(llm.generate([5, 6], **SHORT)), "Preparing" in caplog.text

    assert run() == (expected, True)
    assert run() == (expected, False)
    for graph in folder.rglob("segment-*.xml"):
        graph.write_bytes(graph.read_bytes()[:99])
    assert run() == (expected, True)

    weights = bytearray((ir / "openvino_model.bin").read_bytes())
    values = np.frombuffer(weights, np.uint8)
    values[1000:2000] = values[2000:3000]  # within the first matrix, which is the output layer
    (ir / "openvino_model.bin").write_bytes(weights)
    with load(ir, cache_dir=folder) as updated, load(ir, cache_dir=tmp_path / "empty") as fresh:
        assert np.array_equal(updated.logits(range(300)), fresh.logits(range(300)))
        assert not np.array_equal(updated.logits(range(300)), plain.logits(range(300)))


def test_a_reply_goes_on_when_the_disk_fills(tiny, llm, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fresh = load(tiny("llama").ir, cache_dir=tmp_path)
    monkeypatch.setattr("pipeline.store.entries.seal", fill)
    assert outcome(fresh.generate(PROMPT, **SHORT)) == outcome(llm.generate(PROMPT, **SHORT))


def test_a_pipeline_outlives_the_evictions_of_another(tiny, llm, tmp_path, monkeypatch):
    first = load(tiny("llama").ir, cache_dir=tmp_path)
    monkeypatch.setenv("PIPELINE_CACHE_LIMIT_GB", "0")
    Store(tmp_path).remember("probes", "another model's", bytes, label="")
    assert outcome(first.generate(PROMPT, **SHORT)) == outcome(llm.generate(PROMPT, **SHORT))
    first.close()
    Store(tmp_path).remember("probes", "a third model's", bytes, label="")
    assert len(Store(tmp_path).entries()) == 1


WATCHED = """
import json, sys
connections = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and connections.append(event))
from pipeline import StaticLLMPipeline
ir, context, options = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
llm = StaticLLMPipeline(ir, max_context=context)
chat = [{"role": "user", "content": "Hello"}]
replies = [llm.generate(chat, **options | {"seed": seed}).token_ids for seed in (1, None)]
imported = [name for name, module in sys.modules.items() if module]
print(json.dumps([replies, connections, imported]))
"""


@pytest.fixture(scope="module")
def other_process(tiny, tmp_path_factory):
    options = SAMPLED | {"max_new_tokens": 20}
    command = [sys.executable, "-c", WATCHED, tiny("llama").ir, str(CONTEXT), json.dumps(options)]
    environment = os.environ | {"PIPELINE_CACHE": str(tmp_path_factory.mktemp("empty"))}
    return options, *json.loads(subprocess.check_output(command, env=environment))


def test_running_an_ir_needs_no_network_and_no_export_tools(other_process):
    *_, connections, imported = other_process
    assert connections == []
    assert "openvino" in imported
    assert not {"torch", "transformers", "optimum", "nncf", "openvino_telemetry"} & set(imported)


def test_only_equal_seeds_agree_in_one_process_and_in_two(llm, other_process):
    options, (seeded_there, unseeded_there), *_ = other_process
    chat = [{"role": "user", "content": "Hello"}]
    first, again, *others = (
        llm.generate(chat, **options | {"seed": seed}).token_ids for seed in (1, 1, 2, None, None)
    )
    assert first == again == seeded_there
    assert len({tuple(ids) for ids in (first, unseeded_there, *others)}) == 5


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a mapped file from changing")
def test_files_that_change_under_a_pipeline_never_give_a_wrong_reply(tiny, plain, tmp_path):
    ir, cache = shutil.copytree(tiny("llama").ir, tmp_path / "ir"), tmp_path / "cache"
    weights, expected = ir / "openvino_model.bin", outcome(cold(plain, [5, 6], **SHORT))
    original = weights.read_bytes()
    other = original[:1000] + original[2000:3000] + original[2000:]

    replaced = load(ir, cache_dir=cache)
    weights.unlink()
    weights.write_bytes(other)
    assert outcome(replaced.generate([5, 6], **SHORT)) == expected
    replaced.save(tmp_path / "chat", [{"role": "user", "content": "Hello"}])
    written_over = load(ir, cache_dir=cache)
    for llm in (replaced, written_over):
        restored = llm.restore(tmp_path / "chat")
        assert (restored.cache_used, len(restored.messages)) == (False, 1)

    written_over.generate([5, 6], **SHORT)
    weights.write_bytes(original)
    with pytest.raises(ModelUnavailable, match="changed while it was in use"):
        written_over.generate([5, 6], **SHORT)

    evicted = load(ir, cache_dir=cache)
    shutil.rmtree(cache / "graphs")
    with pytest.raises(StorageError, match="removed from the cache"):
        evicted.generate([5, 6], **SHORT)
