"""What is compiled, how rows reach the cache, and what is kept in memory and on disk."""

import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest

import kvcopy
from pipeline.runtime import shapes
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.stages import Stages
from tests.engine.helpers import (
    CONTEXT,
    FIRST_WINDOW,
    GREEDY,
    SAMPLED,
    cold,
    load,
    outcome,
    random_ids,
    shapes_of,
)

PROMPT = random_ids(FIRST_WINDOW - 40)
ACROSS_A_WINDOW = GREEDY | {"max_new_tokens": 50}
SHORT = GREEDY | {"max_new_tokens": 4}


def test_every_dimension_of_every_compiled_model_is_fixed(tiny, monkeypatch):
    compiled, original = {}, Compiler.load

    def recording(compiler, shape, role):
        compiled[shape] = original(compiler, shape, role)
        return compiled[shape]

    monkeypatch.setattr(Compiler, "load", recording)
    llm = load(tiny("llama").ir)
    llm.generate(PROMPT, **ACROSS_A_WINDOW)
    assert {shape.window for shape in compiled} == {None, *shapes_of(llm).windows}
    assert len({shape.rows for shape in compiled if shape.window}) > 1
    for model in compiled.values():
        ports = [*model.inputs, *model.outputs]
        ports += [port for node in model.get_runtime_model().get_ops() for port in node.outputs()]
        assert all(port.get_partial_shape().is_static for port in ports)
        assert not model.create_infer_request().query_state()


def test_no_row_enters_the_cache_but_through_kvcopy(llm, monkeypatch):
    monkeypatch.setattr(kvcopy.Plan, "run", lambda *arguments, **named: None)
    llm.generate(PROMPT, **ACROSS_A_WINDOW)
    layers = llm.kv_cache()
    assert layers[0][0].shape[2] > FIRST_WINDOW
    assert not np.any(layers)


def test_both_copy_back_ends_give_the_same_reply(tiny, llm, monkeypatch):
    expected = llm.generate(PROMPT, **ACROSS_A_WINDOW)
    paths, run = set(), kvcopy.Plan.run
    monkeypatch.setattr(kvcopy.Plan, "run", lambda *arguments: paths.add(run(*arguments)))
    monkeypatch.setenv("KVCOPY_BACKEND", "copy_to")
    assert outcome(load(tiny("llama").ir).generate(PROMPT, **ACROSS_A_WINDOW)) == outcome(expected)
    assert paths == {"copy_to"}


def test_only_one_windows_models_stay_in_memory(tiny, monkeypatch):
    alive, get = weakref.WeakSet(), Stages.get

    def tracking(*arguments):
        alive.add(stage := get(*arguments))
        return stage

    monkeypatch.setattr(Stages, "get", tracking)
    monkeypatch.setattr(shapes, "_SPARE_BYTES", 0)  # as for a model of real size
    llm = load(tiny("llama").ir)
    for length in (9, CONTEXT - 9, 9):
        llm.reset()
        llm.prepare(random_ids(length))
        llm.generate(random_ids(length), **SHORT)
        assert 0 < len(alive) <= len(shapes_of(llm).rows)
    llm.close()
    gc.collect()
    assert not alive


def test_the_disk_cache_is_hit_unless_something_changed(tiny, plain, tmp_path, caplog):
    folder, ir = tmp_path / "mon caché", shutil.copytree(tiny("llama").ir, tmp_path / "modèle 1")
    expected = outcome(cold(plain, [5, 6], **SHORT))

    def run():
        caplog.clear()
        with caplog.at_level(logging.INFO, "pipeline"), load(ir, cache_dir=folder) as llm:
            return outcome(llm.generate([5, 6], **SHORT)), "Compiling" in caplog.text

    assert run() == (expected, True)
    assert run() == (expected, False)
    for damage in (lambda data: data[: len(data) // 2], lambda data: bytes(len(data))):
        for blob in folder.rglob("*.blob"):
            blob.write_bytes(damage(blob.read_bytes()))
        assert run() == (expected, True)

    weights = bytearray((ir / "openvino_model.bin").read_bytes())
    values = np.frombuffer(weights, np.uint8)
    values[1000:2000] = values[2000:3000]  # within the first matrix, which is the output layer
    (ir / "openvino_model.bin").write_bytes(weights)
    with load(ir, cache_dir=folder) as updated, load(ir, cache_dir=tmp_path / "empty") as fresh:
        assert np.array_equal(updated.logits(range(300)), fresh.logits(range(300)))
        assert not np.array_equal(updated.logits(range(300)), plain.logits(range(300)))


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
