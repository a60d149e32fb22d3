import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvcopy
from pipeline import PipelineError, StaticLLMPipeline
from pipeline.kvmap import __main__ as command
from pipeline.kvmap.plot import draw
from pipeline.kvmap.ranges import measure
from pipeline.kvmap.report import build_report
from pipeline.kvmap.run import run_text
from pipeline.kvmap.tables import as_text
from tests.kv.helpers import SHORT_ROLLBACK, STABLE_MODEL, cache_of, continuation, some_tokens

TEXT = "The cache holds a key and a value\nfor every token, naïvely. " * 2


@pytest.fixture
def kvmap(monkeypatch, capsys, tmp_path):
    def run(*arguments, model=STABLE_MODEL):
        arguments = ["kvmap", "--model", model, "--device", "CPU", *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        command.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_the_layout_follows_from_the_config(kvmap, tiny):
    report = json.loads(kvmap("--json", model=tiny("gemma3").ir))
    per_token = 4 * (2 * 32 * 2 + 4)  # layers; key and value, head size, fp16; the value's scale
    assert report["bytes_per_token"] == per_token
    ladder = [window["tokens"] for window in report["windows"]]
    assert ladder[0] == report["window"] < 1024 <= ladder[-1]
    assert [window["bytes"] for window in report["windows"]] == [n * per_token for n in ladder]
    assert [layer["sliding_window"] for layer in report["layers"]] == [24, 24, None, 24]
    assert report["layers"][0]["tensors"][1] == {
        "role": "value",
        "dtype": "float16",
        "axes": ["batch", "heads", "size", "tokens"],
        "shape": [1, 1, 32, ladder[0]],
        "strides": [64 * ladder[0], 64 * ladder[0], 2 * ladder[0], 2],
        "bytes_per_token": 64,
    }


def test_the_command_measures_plots_and_dumps_a_file(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    dump, plot = tmp_path / "kv.safetensors", tmp_path / "kv.png"
    arguments = ["--model", STABLE_MODEL, "--device", "CPU", "--file", tmp_path / "text"]
    arguments += ["--json", "--dump", dump, "--plot", plot]
    done = subprocess.run([sys.executable, "-m", "pipeline.kvmap", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    report, dumped = json.loads(done.stdout), load_file(dump)

    llm = StaticLLMPipeline(STABLE_MODEL, "CPU")
    assert dumped["tokens"].tolist() == llm.encode(TEXT)
    for index, pair in enumerate(cache_of(llm, TEXT)):
        for role, rows in zip(("key", "value"), pair, strict=True):
            np.testing.assert_array_equal(dumped[f"layers.{index}.{role}"], rows)
            heads = report["layers"][index][role]["heads"]
            assert [head["max"] for head in heads] == rows.max(axis=(0, 2, 3)).tolist()
            assert all(0.001 < head["int8_error"] < 0.01 for head in heads)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("kv", "expected"),
    [("fp16", ["value_scale", "if not rotated"]), ("int8", ["key_scale", "--kv fp16"])],
)
def test_the_tables(kvmap, kv, expected):
    text = kvmap("--prompt", "a", "--kv", kv)
    assert all(part in text for part in [*expected, "K outliers", kvcopy.backend()])


@pytest.mark.parametrize("backend", ["", "copy_to"])
def test_every_copy_is_listed_with_its_path(monkeypatch, backend):
    monkeypatch.setenv("KVCOPY_BACKEND", backend)
    llm = StaticLLMPipeline(STABLE_MODEL, "CPU", prefill_rows=128, decode_rows=1)
    copies = run_text(llm, some_tokens(200)).copies
    listed = [(copy.kind, copy.first_token, copy.tokens) for copy in copies]
    assert sum(tokens for kind, _, tokens in listed if kind == "prefill") == 200
    assert listed[-1] == ("decode", 200, 1)
    assert copies[-1].bytes == llm.kv_layout().bytes_per_token
    assert {copy.path for copy in copies} == {kvcopy.backend()}


def test_the_cpu_moves_no_rows_as_the_cache_grows(tiny):
    llm = StaticLLMPipeline(tiny("llama", max_position_embeddings=2048).ir, "CPU")
    copies = run_text(llm, some_tokens(1029)).copies
    assert {copy.kind for copy in copies} == {"prefill", "decode"}


def test_of_many_windows_the_doublings_and_the_last_are_shown():
    llm = StaticLLMPipeline(STABLE_MODEL, "CPU")
    run = run_text(llm, "a")
    windows = [{"tokens": n, "bytes": 128 * n} for n in range(256, 30_000, 256)]
    report = build_report(llm, run) | {"windows": windows}
    expected = ["256", "512", "1,024", "2,048", "4,096", "8,192", "16,384", "29,952"]
    assert [line.split()[0] for line in as_text(report).splitlines() if "MB" in line] == expected
    (sizes,) = (axes for axes in draw(report, run).axes if axes.get_xlabel() == "window")
    assert [label.get_text() for label in sizes.get_xticklabels()] == expected


def test_sliding_window_layers_are_reported_as_they_are_held(kvmap, tiny, monkeypatch):
    monkeypatch.setattr(*SHORT_ROLLBACK)
    model, text = tiny("gemma3").ir, TEXT * 6
    llm = StaticLLMPipeline(model, "CPU")
    count = len(llm.encode(text))
    assert count > 256
    files = "--dump", "kv.safetensors", "--plot", "kv.png"
    report = json.loads(kvmap("--prompt", text, "--json", *files, model=model))
    per_token = 2 * 32 * 2 + 4  # of a layer
    assert all(w["bytes"] == (w["tokens"] + 3 * 256) * per_token for w in report["windows"])
    blocks = [layer["tensors"][0]["shape"][0] for layer in report["layers"]]
    assert blocks == [1, 1, report["window"] // 256, 1]
    firsts = [layer["first_token"] for layer in report["layers"]]
    assert firsts == [count - 256, count - 256, 0, count - 256]

    continuation(llm, text, tokens=1)
    dumped = load_file("kv.safetensors")
    for index, (key, _) in enumerate(llm.kv_cache()):
        np.testing.assert_array_equal(dumped[f"layers.{index}.key"], key)
        assert report["layers"][index]["key"]["max"] == key.max()
    tables = as_text(report)
    assert "3 layers with a sliding window stop growing" in tables
    assert "3 layers with a sliding window hold only the last 256" in tables


def test_outlier_channels_are_found_in_their_head():
    rows = np.random.default_rng(0).normal(size=(1, 3, 50, 16))
    rows[0, 1, :, 5] += 10
    rows[0, 2] = 0
    heads = measure(rows, "key", "fp16")["heads"]
    assert [head["outlier_channels"] for head in heads] == [[], [5], []]
    assert heads[2]["int8_error"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot", "kv.png"], "needs a text"),
        (["--prompt", ""], "empty"),
        (["--file", "missing.txt"], "Cannot read missing.txt"),
        (["--prompt", "a", "--dump", "notes.txt"], "ends in .safetensors"),
        (["--prompt", "a", "--plot", "missing/kv.png"], "folder that exists"),
        (["--prompt", TEXT, "--max-context", "8"], "context holds 8"),
    ],
)
def test_mistakes_are_explained(kvmap, arguments, message):
    with pytest.raises(PipelineError, match=message):
        kvmap(*arguments)
