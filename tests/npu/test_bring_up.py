"""Compiling ahead, the self-check, and what each device argument does when either fails."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import DeviceUnavailable, InvalidInput, StaticLLMPipeline
from pipeline.device.npu import Npu, find_npu
from pipeline.graph import static
from pipeline.kvmap.run import run_text
from pipeline.sources import obtain
from pipeline.store import Store
from pipeline.store.manifest import seal
from tests.npu.faults import FAULTS, inject
from tests.npu.helpers import GREEDY, LABEL, WINDOWS, executor_of, load, random_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_windows")]
without_npu = pytest.mark.skipif(bool(find_npu()), reason="needs a machine with no NPU")


@pytest.fixture
def model(tiny):
    return tiny("llama", "int8").ir


@pytest.fixture(autouse=True)
def status_lines(caplog):
    caplog.set_level("INFO", "pipeline")


def test_a_second_start_compiles_and_checks_nothing(model, cache, caplog):
    llm = load(model, "auto", cache_dir=cache)
    assert (llm.device, llm.device_check.failure, caplog.messages) == (LABEL, None, [])


def test_after_compile_all_no_reply_waits_for_a_model(model, cache, monkeypatch):
    llm = load(model, cache_dir=cache)
    monkeypatch.delattr(executor_of(llm), "_load_model")
    assert llm.generate(random_ids(40), **GREEDY).finish_reason == "length"
    assert llm.kv_layout().window == WINDOWS[-1]


def test_a_move_to_a_larger_window_is_told_from_new_rows(model, cache):
    copies = run_text(load(model, cache_dir=cache), random_ids(WINDOWS[0] + 5)).copies
    assert [copy.tokens for copy in copies if copy.kind == "window"] == [WINDOWS[0]]


@pytest.mark.parametrize("fault", ["wrong layout", "stale rows", "lost row"])
def test_a_fault_is_found_and_remembered(model, cache, monkeypatch, caplog, fault):
    message = FAULTS[fault][-1]
    with monkeypatch.context() as patch:
        inject(patch, fault)
        with pytest.raises(DeviceUnavailable, match=message):
            load(model, cache_dir=cache, self_check="again")
    with pytest.raises(DeviceUnavailable, match=message):
        load(model, cache_dir=cache)

    caplog.clear()
    llm = load(model, "auto", cache_dir=cache)
    assert llm.device == "CPU"
    assert re.search(message, llm.device_reason)
    assert caplog.messages == [f"{llm.device_reason} Using the CPU."]

    unchecked = load(model, cache_dir=cache, self_check=False)
    assert (unchecked.device, unchecked.device_check) == (LABEL, None)


def test_a_new_driver_is_compiled_for_and_checked_again(model, cache, monkeypatch, caplog):
    monkeypatch.setattr("pipeline.device.devices.Npu", lambda: Npu(driver="2"))
    load(model, cache_dir=cache)
    assert "Compiling 3 of 3" in caplog.text
    assert "Checking" in caplog.text


@pytest.mark.parametrize("by_the_plugin", [False, True])
def test_damaged_blobs_are_made_again(model, cache, caplog, by_the_plugin):
    expected = load(model, cache_dir=cache).generate([5, 6], max_new_tokens=4, **GREEDY)
    for blob in cache.rglob("*.blob"):
        with blob.open("rb+") as stream:
            stream.seek(0 if by_the_plugin else blob.stat().st_size // 2)
            stream.write(bytes(4096))
    if by_the_plugin:  # as when a compiler has written them so
        for blob in cache.rglob("*.blob"):
            seal(blob.parent, "blobs", Store(cache).content_hash)
    reply = load(model, cache_dir=cache).generate([5, 6], max_new_tokens=4, **GREEDY)
    assert reply.logprobs == expected.logprobs
    assert (f"The {LABEL} cannot load" if by_the_plugin else "is damaged") in caplog.text


def test_only_a_change_of_code_makes_graphs_and_blobs_again(model, cache, tmp_path, monkeypatch):
    sources = shutil.copytree(Path(static.__file__).parent, tmp_path / "graph")
    shutil.copytree(Path(static.__file__).parents[1] / "ir", tmp_path / "ir")
    monkeypatch.setattr(static, "__file__", str(sources / "static.py"))
    source, entries = (sources / "rope.py").read_text("utf-8"), set(cache.glob("[!.]*/*"))
    (sources / "rope.py").write_text("# New.\n" + source.replace('"""', '"""New. ', 1), "utf-8")
    form = load(model, cache_dir=cache)._driver._engine.executor.graphs.form
    assert set(cache.glob("[!.]*/*")) == entries
    (sources / "rope.py").write_text(source + "NEW = 1\n", "utf-8")
    files = obtain(model, weights=None, int4_groups=(), store=Store(cache))
    assert static.Graphs.of(files, form, "fp16", Store(cache)).folder not in entries


def test_a_compiler_that_aborts_is_survived(model, cache, monkeypatch, caplog):
    shutil.rmtree(cache / "compiled")
    with monkeypatch.context() as patch:
        inject(patch, "abort")
        with pytest.raises(DeviceUnavailable, match=r"compiler or the driver .* crashed"):
            load(model, cache_dir=cache)
    caplog.clear()
    llm = load(model, "auto", cache_dir=cache)
    assert (llm.device, "crashed" in llm.device_reason) == ("CPU", True)
    assert "Compiling" not in caplog.text
    assert load(model, cache_dir=cache, self_check=False).device == LABEL  # "NPU" tries again


def test_a_refused_compile_gives_its_cause(model, cache):
    with pytest.raises(DeviceUnavailable, match=r"cannot compile .*XPU.* not registered"):
        load(model, properties={"NPUW_DEVICES": "XPU"}, cache_dir=cache)


def test_weights_that_the_npu_cannot_take_are_refused_before_compiling(tiny, tmp_path, caplog):
    model = shutil.copytree(tiny("llama", "int4").ir, tmp_path / "model")
    config = json.loads((model / "config.json").read_bytes()) | {"_name_or_path": "owner/name"}
    (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
    command = "static-llm doctor --compile --device NPU --weights int4 --model owner/name"
    with pytest.raises(DeviceUnavailable, match=f"groups of 64.*{command}"):
        load(model)
    assert load(model, "auto").device == "CPU"
    assert "Compiling" not in caplog.text


@without_npu
def test_with_no_npu_auto_says_so_and_npu_is_an_error(model, cache, caplog):
    llm = StaticLLMPipeline(model, cache_dir=cache, properties={"NPU_TURBO": True})
    assert (llm.device, caplog.messages) == ("CPU", ["No NPU was found. Using the CPU."])
    assert not llm.npu_failed
    with pytest.raises(DeviceUnavailable, match="No NPU"):
        StaticLLMPipeline("no such model, so nothing was fetched", "NPU")


@pytest.mark.parametrize(
    ("device", "name", "value"),
    [
        ("NPU", "NPUW_FLOD", "YES"),
        ("NPU", "NPUW_FOLD", "perhaps"),
        ("NPU", "NO_SUCH_PROPERTY", 1),
        ("CPU", "INFERENCE_NUM_THREADS", "many"),
        ("CPU", "NPU_TURBO", "YES"),
    ],
)
def test_a_wrong_property_is_named(model, device, name, value):
    properties = {name: value} | ({"NPUW_DEVICES": "CPU"} if device == "NPU" else {})
    with pytest.raises(InvalidInput, match=name):
        StaticLLMPipeline(model, device, properties=properties)


def test_a_home_folder_with_letters_outside_ascii(model, tmp_path):
    (home := tmp_path / "José 王").mkdir()
    ours = shutil.copytree(model, home / "модель")
    names = ("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_CACHE_HOME", "TMPDIR", "TEMP")
    environment = os.environ | dict.fromkeys(names, str(home)) | {"PIPELINE_CACHE": ""}
    options = ["--device", "NPU", "--property", "NPUW_DEVICES=CPU", "--max-context", "64"]
    command = [sys.executable, "-m", "pipeline", "doctor", ours, *options]
    run = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert (run.returncode, "tokens/s" in run.stdout) == (0, True), run.stderr
    assert len(list(home.rglob("*.blob"))) == 3
