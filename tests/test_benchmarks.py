"""The benchmarks' arithmetic, and that they run. Nothing here depends on how fast anything is."""

import importlib
import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from pipeline import PipelineError, StaticLLMPipeline
from pipeline.sources.ir import weight_format
from pipeline.store import Store
from tests.kv.helpers import STABLE_MODEL
from tests.support.recipes import PROJECT
from tests.support.reference import reference_logits

SCRIPTS = PROJECT / "scripts"


@pytest.fixture(scope="module")
def scripts():
    names = ("results", "tables", "timing", "prompts", "models", "process", "machine", "worker")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        yield SimpleNamespace(
            quality=importlib.import_module("bench_quality"),
            kv=importlib.import_module("bench_kv"),
            **{name: importlib.import_module(f"llm_bench.{name}") for name in names},
        )


def run_script(name, *arguments):
    return subprocess.run(
        [sys.executable, SCRIPTS / name, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": str(PROJECT)},
    )


def run_of(scripts, samples):
    machine = {"cpu": "A CPU", "threads": 2, "gb_per_second": 20}
    return scripts.results.Run("owner/model", "int8", "CPU", False, "", machine, samples=samples)


def sample(part, case, engine, **figures):
    return {"part": part, "case": case, "engine": engine, **figures}


def verdicts(scripts, runs):
    lines = scripts.tables.report(runs).partition(": targets")[2].strip().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return {(row[0], row[1].partition(" (")[0]): (row[2], row[4]) for row in rows}


def test_decode_targets_take_the_fastest_peer_of_each_workload(scripts):
    token_ms = {
        "ours": [10, 10, 10, 10],
        "genai": [10, 20, 20, 40],
        "genai-lookup": [30, 30, 5, 20],
        "llama.cpp": [20, 10, 20, 40],
    }
    samples = [
        sample("workloads", f"{workload}, greedy", engine, token_ms=ms * factor)
        for engine, times in token_ms.items()
        for workload, ms in zip(scripts.prompts.WORKLOADS, times, strict=True)
        for factor in (1, 0.9, 7 if engine == "ours" else 1.1)
    ]
    found = verdicts(scripts, [run_of(scripts, samples)])
    assert found["Decode, geometric mean", "genai"][0] == "2.00x"
    assert found["Decode, geometric mean", "fastest peer"] == ("1.00x", "MISSED")
    assert found["Decode, worst workload", "fastest peer"] == ("0.50x", "MISSED")
    assert found["Decode, speculate=False", "genai-static"] == ("", "not measured")


def test_a_ratio_comes_from_the_latest_run_that_has_both_sides(scripts):
    def memory(**peaks):
        case = "chat of up to 500 tokens"
        return run_of(scripts, [sample("memory", case, e, peak_mb=mb) for e, mb in peaks.items()])

    row = ("Peak memory, chat of up to 500 tokens", "genai")
    assert verdicts(scripts, [memory(ours=900), memory(genai=600)])[row] == ("", "not measured")
    runs = [memory(ours=2000, genai=1000), memory(ours=900, genai=600), memory(ours=100)]
    assert verdicts(scripts, runs)[row] == ("1.50x", "met")
    assert verdicts(scripts, runs[:1])[row] == ("2.00x", "MISSED")


def test_speeds_leave_out_the_first_token_and_loading(scripts):
    steps = [
        {"seconds": seconds, "token_ids": [7] * tokens, "load_seconds": loading}
        for seconds, tokens, loading in [(3, 1, 2), (0.25, 1, 0), (9, 2, 8), (0.75, 3, 0)]
    ]
    assert scripts.timing.speeds(steps, 4 * 10**9, least_tokens=7) == {
        "first_token_ms": 1000,
        "token_ms": 250,
        "tokens_per_step": 2,
        "gb_per_second": 8,
        "reply_tokens": 7,
    }
    assert list(scripts.timing.speeds(steps, 1, least_tokens=8)) == ["first_token_ms"]


def test_prompts_have_their_stated_lengths_and_share_no_beginning(scripts, smollm):
    store = Store()
    model = scripts.models.exported(str(smollm.ir), None, "CPU", store)
    assert weight_format(model.graph) == "int8"
    prompts = scripts.prompts.Prompts(model, store)
    for workload in scripts.prompts.WORKLOADS:
        texts = scripts.prompts.texts(workload)
        assert len(set(texts)) >= 6
        if workload in ("editing", "document"):
            assert all(150 <= len(prompts.tokenizer.encode(text)) <= 300 for text in texts)
    drawn = [prompts.of_length(length, index) for length in (32, 4096) for index in range(3)]
    assert [len(ids) for ids in drawn] == [32] * 3 + [4096] * 3
    assert len({ids[0] for ids in drawn}) == 6
    for joined in (False, True):
        assert sum(map(len, scripts.quality.sequences(prompts, 3000, joined))) == 3000


def test_our_steps_are_the_pipeline_s_and_a_repeated_prompt_gains_nothing(scripts, tiny):
    folder, prompt = tiny("llama").ir, [5, 6, 7, 8] * 4
    # With its rows given, a pipeline chooses its calls without the clock, so steps repeat.
    reply = StaticLLMPipeline(folder, "CPU", decode_rows=4).generate(
        prompt, max_new_tokens=60, temperature=0, ignore_eos=True
    )
    spec = scripts.process.Spec(
        "ours", "ours", 1, {"model": str(folder), "device": "CPU", "decode_rows": 4}
    )
    with scripts.process.Worker(spec) as worker:
        for _ in range(2):
            steps = worker.generate(scripts.timing.Request(prompt, 60, ignore_eos=True))
            assert scripts.timing.tokens_of(steps) == reply.token_ids
            assert len(steps) == 1 + reply.steps
            assert all(0 < step["model_seconds"] < step["seconds"] for step in steps)


def test_a_failed_engine_says_why(scripts, tmp_path):
    spec = scripts.process.Spec("ours", "ours", 1, {"model": str(tmp_path)})
    with (
        scripts.process.Worker(spec) as worker,
        pytest.raises(PipelineError, match="is not a model"),
    ):
        worker.generate(scripts.timing.Request([1], 1))


def test_macos_is_measured_without_proc_or_affinity(scripts, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    assert scripts.machine.thread_count() >= 1
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=7_000_000))
    monkeypatch.setattr(scripts.worker, "sys", SimpleNamespace(platform="darwin"))
    assert scripts.worker.memory_mb()["peak_mb"] == 7


@pytest.mark.parametrize("lookup_tokens", [0, 3])
def test_llama_cpp_runs_the_same_model(scripts, tiny, lookup_tokens):
    pytest.importorskip("llama_cpp")
    from llm_bench.gguf_file import gguf_of

    checkpoint = tiny("llama", rope_scaling=None).checkpoint
    options = {"threads": 1, "context": 256, "end_ids": [], "flash_attention": False}
    options |= {"model": str(gguf_of(checkpoint, "fp16", Store())), "lookup_tokens": lookup_tokens}
    prompt = list(range(10, 200))
    with scripts.process.Worker(scripts.process.Spec("llama.cpp", "llama", 1, options)) as worker:
        worker.generate(scripts.timing.Request([*prompt[:50], 3, 4], 2))
        steps = worker.generate(scripts.timing.Request(prompt, 30, continues=True))
    reply = scripts.timing.tokens_of(steps)
    expected = reference_logits(checkpoint, prompt + reply)[len(prompt) - 1 : -1]
    assert len(reply) == 30
    assert (expected.max(axis=1) - expected[range(30), reply]).max() < 0.05


def test_runs_add_up_in_one_file_and_are_reported_from_it(tiny, tmp_path):
    folder, file = tiny("llama").ir, tmp_path / "results.json"
    common = ["--model", folder, "--json", file, "--engines", "ours", "--rounds", 1]
    common += ["--reply-tokens", 8, "--turn-tokens", 8, "--turns", 2, "--lengths", 32]
    for parts in (["lengths", "turns", "host"], ["memory"]):
        done = run_script("bench_llm.py", *common, "--parts", *parts)
        assert done.returncode == 0, done.stderr
    text = file.read_text(encoding="utf-8")
    assert folder.parent.name not in text and tmp_path.name not in text
    parts = [{sample["part"] for sample in run["samples"]} for run in json.loads(text)["runs"]]
    assert parts == [{"lengths", "turns", "host"}, {"memory"}]

    chart = tmp_path / "chart.png"
    report = run_script("bench_llm.py", "--report", "--json", file, "--chart", chart).stdout
    assert "32 tokens" in report and "peak mb" in report
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_the_published_results_can_be_reported(scripts):
    found = verdicts(scripts, scripts.results.load(PROJECT / "docs/results/speed.json")[:1])
    assert found["Decode, geometric mean", "genai"][0].endswith("x")


def test_a_mistyped_copy_backend_ends_a_command_with_one_message(monkeypatch):
    monkeypatch.setenv("KVCOPY_BACKEND", "numpy")
    done = run_script("bench_kvcopy.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: KVCOPY_BACKEND must be")


def test_a_processor_that_is_not_there_is_refused():
    done = run_script("bench_llm.py", "--report", "--cpus", 99999)
    assert done.returncode == 2 and "--cpus" in done.stderr


def test_a_file_of_something_else_is_not_overwritten(tmp_path):
    file = tmp_path / "notes.json"
    file.write_text("[1]", encoding="utf-8")
    done = run_script("bench_llm.py", "--json", file)
    assert done.returncode == 1 and "does not hold results" in done.stderr
    assert file.read_text(encoding="utf-8") == "[1]"


def test_quality_scores_match_their_definitions(scripts):
    reference = np.log(np.array([[0.75, 0.25]] * 100, np.float32))
    found = reference + 40  # a shift changes nothing
    found[90:] = np.log([0.25, 0.75])
    scores = scripts.quality.score(lambda ids: found, [[0] * 100], [reference])
    assert scores["mean_kl"] == pytest.approx(0.1 * 0.5 * math.log(3), rel=1e-4)
    assert scores["top_token_agreement"] == 0.9


def test_every_part_of_the_kv_benchmark_runs(scripts, tmp_path, monkeypatch):
    options = "--lengths 128 400 --restore-tokens 100 --fact-tokens 300 --facts 2 --rounds 1"
    places = ["--model", str(STABLE_MODEL), "--json", str(tmp_path / "results.json")]
    monkeypatch.setattr(sys, "argv", ["bench_kv.py", *options.split(), *places])
    scripts.kv.main()
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert [row["length"] for row in results["speed"]] == [128, 128, 400, 400]
    restored = [(row["cached_tokens"], row["same_reply"]) for row in results["restore"]]
    assert restored == [(99, True)] * 2
    assert [row["kv"] for row in results["facts"]] == ["fp16", "int8"] * 2
