import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvcopy
from pipeline import PipelineError, StaticLLMPipeline
from pipeline.kvmap import __main__ as command
from pipeline.kvmap.ranges import measure
from pipeline.kvmap.run import run_text
from tests.kv.helpers import STABLE_MODEL, cache_of, some_tokens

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
    per_token = 4 * 2 * 32 * 2  # layers, key and value, head size, fp16
    assert report["bytes_per_token"] == per_token
    ladder = [window["tokens"] for window in report["windows"]]
    assert ladder[0] == report["window"] < 1024 <= ladder[-1]
    assert [window["bytes"] for window in report["windows"]] == [n * per_token for n in ladder]
    assert [layer["sliding_window"] for layer in report["layers"]] == [24, 24, None, 24]
    assert report["layers"][0]["tensors"][1] == {
        "role": "value",
        "dtype": "float16",
        "axes": ["batch", "heads", "tokens", "size"],
        "shape": [1, 1, ladder[0], 32],
        "strides": [64 * ladder[0], 64 * ladder[0], 64, 2],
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
    [("fp16", ["128 bytes per token", "if not rotated"]), ("int8", ["key_scale", "--kv fp16"])],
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


def test_a_move_up_the_ladder_is_told_from_new_rows(tiny):
    llm = StaticLLMPipeline(tiny("llama", max_position_embeddings=2048).ir, "CPU")
    edge = next(window for window in llm.kv_layout().windows if window >= 1024)
    copies = run_text(llm, some_tokens(edge + 5)).copies
    assert [copy.tokens for copy in copies if copy.kind == "window"] == [edge]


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
