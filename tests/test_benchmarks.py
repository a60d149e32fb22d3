"""The benchmarks' arithmetic, and that they run. Nothing here depends on how fast anything is."""

import importlib
import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec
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
    names += ("footprint", "lineup")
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
    return scripts.results.Run("owner/model", "int8", "CPU", None, "", machine, samples=samples)


def sample(part, case, engine, **figures):
    return {"part": part, "case": case, "engine": engine, **figures}


def first_table(report):
    lines = report.split("\n\n")[1].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return {row[0]: row[1:] for row in rows}


def test_the_summary_takes_each_peer_s_better_setting_for_each_measure(scripts):
    times = {"ours-plain": (100, 10), "genai": (300, 8), "llama.cpp": (200, 30)}
    times["llama.cpp-flash"] = (400, 20)
    samples = [
        sample("lengths", "32 tokens", engine, first_token_ms=first * factor, token_ms=ms * factor)
        for engine, (first, ms) in times.items()
        for factor in (1, 0.9, 7)
    ]
    starts = {"ours-plain": 2, "genai": 4, "genai-cached": 3}
    samples += [sample("startup", "later runs", e, start_seconds=s) for e, s in starts.items()]
    samples += [sample("gap", "reply of 9 tokens", "ours-plain", gap_ratio=1.5)]
    assert first_table(scripts.tables.report([run_of(scripts, samples)])) == {
        "First token, prompt of 32 tokens, ms": ["100", "300", "200", "2.00x", "3.00x"],
        "Time per token after 32 tokens, ms": ["10.0", "8.00", "20.0", "0.80x", "0.80x"],
        "Start to first token, later runs, s": ["2.00", "3.00", "", "1.50x", "1.50x"],
        "Longest gap over the median gap, reply of 9 tokens": ["1.50", "", "", "", ""],
    }


def test_a_ratio_is_taken_within_one_run_and_for_each_of_our_engines(scripts):
    def memory(peaks):
        return run_of(scripts, [sample("memory", "chat", e, peak_mb=mb) for e, mb in peaks.items()])

    apart = scripts.tables.report([memory({"genai": 600}), memory({"ours": 900})])
    assert first_table(apart) == {"Peak memory, chat, MB": ["", "600", "", "", ""]}
    both = scripts.tables.report([memory({"ours": 400, "ours-plain": 300, "genai": 600})])
    assert {name: row[-1] for name, row in first_table(both).items()} == {
        "Peak memory, chat, MB (ours)": "1.50x",
        "Peak memory, chat, MB (ours-plain)": "2.00x",
    }


def test_speeds_count_every_wait(scripts):
    reply = {"token_ids": [7] * 5, "seconds": [3, 0.25, 0, 1.75, 0], "tokens_per_step": 2}
    assert scripts.timing.speeds(reply, 4 * 10**9, least_tokens=5) == {
        "first_token_ms": 3000,
        "token_ms": 500,
        "tokens_per_step": 2,
        "gb_per_second": 4,
        "reply_tokens": 5,
    }
    assert list(scripts.timing.speeds(reply, 1, least_tokens=6)) == ["first_token_ms"]


def test_the_wait_for_the_first_token_is_no_gap(scripts):
    assert scripts.footprint.gap_figures([9, 0.25, 0.5, 2]) == {
        "longest_gap_ms": 2000,
        "median_gap_ms": 500,
        "longest_after_token": 3,
        "gap_ratio": 4,
    }


def test_prompts_have_their_stated_lengths_and_share_no_beginning(scripts, smollm):
    store = Store()
    model = scripts.models.exported(str(smollm.ir), None, "CPU", store)
    assert weight_format(model.graph) == "int8"
    prompts = scripts.prompts.Prompts(model, store)
    for workload in scripts.prompts.WORKLOADS:
        texts = scripts.prompts.texts(workload)
        assert len(set(texts)) >= 12
        if workload in ("editing", "document"):
            assert all(70 <= len(prompts.tokenizer.encode(text)) <= 300 for text in texts)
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
            timed = worker.generate(scripts.timing.Request(prompt, 60, ignore_eos=True))
            assert timed["token_ids"] == reply.token_ids
            assert len(timed["seconds"]) == 60
            assert timed["tokens_per_step"] == reply.tokens_per_step


@pytest.mark.parametrize(
    ("module", "package", "unwanted"),
    [
        ("ours", "pipeline", {"openvino_genai", "llama_cpp"}),
        ("genai", "openvino_genai", {"pipeline", "kvcopy", "llama_cpp", "psutil"}),
        ("llama", "llama_cpp", {"pipeline", "kvcopy", "openvino", "psutil"}),
    ],
)
def test_a_worker_imports_only_its_own_engine(module, package, unwanted):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    code = "import sys; sys.modules['openvino_telemetry'] = None; "
    code += f"import llm_bench.worker, llm_bench.engines.{module}; print(*sys.modules)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (SCRIPTS, PROJECT)))}
    imported = subprocess.check_output([sys.executable, "-c", code], env=env, encoding="utf-8")
    assert not (unwanted | {"torch", "transformers"}) & set(imported.split())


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


@pytest.mark.parametrize("drafts", ["none", "lookup", "model"])
def test_llama_cpp_runs_the_same_model(scripts, tiny, drafts):
    pytest.importorskip("llama_cpp")
    from llm_bench.gguf_file import gguf_of

    checkpoint = tiny("llama", rope_scaling=None).checkpoint
    options = {"threads": 1, "context": 256, "end_ids": [], "flash_attention": False}
    options |= {"model": str(gguf_of(checkpoint, "fp16", Store()))}
    options |= {"draft_tokens": 0 if drafts == "none" else 3}
    options |= {"draft": options["model"]} if drafts == "model" else {}
    prompt = list(range(10, 200))
    with scripts.process.Worker(scripts.process.Spec("llama.cpp", "llama", 1, options)) as worker:
        worker.generate(scripts.timing.Request([*prompt[:50], 3, 4], 2))
        timed = worker.generate(scripts.timing.Request(prompt, 30, continues=True))
    reply = timed["token_ids"]
    expected = reference_logits(checkpoint, prompt + reply)[len(prompt) - 1 : -1]
    assert len(reply) == 30
    assert (expected.max(axis=1) - expected[range(30), reply]).max() < 0.05


@pytest.mark.slow
def test_runs_add_up_in_one_file_and_are_reported_from_it(tiny, tmp_path):
    folder, file = tiny("llama").ir, tmp_path / "results.json"
    common = ["--model", folder, "--json", file, "--engines", "ours", "--rounds", 1]
    common += ["--reply-tokens", 8, "--turn-tokens", 8, "--turns", 2, "--lengths", 32]
    common += ["--workloads", "chat", "--long-turns", 2]
    for parts in (["workloads", "lengths", "turns"], ["long-chat"]):
        done = run_script("bench_llm.py", *common, "--parts", *parts)
        assert done.returncode == 0, done.stderr
    text = file.read_text(encoding="utf-8")
    assert folder.parent.name not in text and tmp_path.name not in text
    parts = [{sample["part"] for sample in run["samples"]} for run in json.loads(text)["runs"]]
    assert parts == [{"workloads", "lengths", "turns"}, {"long-chat"}]

    chart = tmp_path / "chart.png"
    report = run_script("bench_llm.py", "--report", "--json", file, "--chart", chart).stdout
    assert "32 tokens" in report and "peak mb" in report
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_random_model_gives_every_measure_without_speculation(tiny, tmp_path):
    folder, file = tmp_path / "random", tmp_path / "results.json"
    sizes = "--layers 2 --hidden 128 --intermediate 256 --heads 4 --kv-heads 2 --head-size 32"
    writing = ["random_model.py", folder, *sizes.split(), "--tokenizer", tiny("llama").checkpoint]
    done = run_script(*writing)
    assert done.returncode == 0, done.stderr
    assert 0.5 < reference_logits(folder, list(range(10, 60))).std() < 2
    assert "is not empty" in run_script(*writing).stderr

    options = "--weights int4 --rounds 1 --long-rounds 2 --lengths 32 2001 --reply-tokens 8"
    options += " --memory-tokens 600 --gap-tokens 40"
    options += " --engines ours-plain genai llama.cpp llama.cpp-flash"
    options += " --parts lengths follow-up memory startup gap server busy-thread"
    done = run_script("bench_llm.py", "--model", folder, "--json", file, *options.split())
    assert done.returncode == 0, done.stderr
    rows = list(first_table(done.stdout).values())
    assert [bool(row[0]) for row in rows] == [True] * 19
    for column, package in ((1, "openvino_genai"), (2, "llama_cpp")):
        assert sum(bool(row[column]) for row in rows) == (8 if find_spec(package) else 0)

    (run,) = json.loads(file.read_bytes())["runs"]
    assert (run["weights"], run["isa"]) == ("int4", None)
    assert {s["chat_tokens"] for s in run["samples"] if s["part"] == "memory"} == {600}
    lengths = [s for s in run["samples"] if s["part"] == "lengths"]
    assert {s["reply_tokens"] for s in lengths} == {32}
    assert [s["prompt_tokens"] for s in lengths if s["engine"] == "ours-plain"] == [32, 2001, 2001]


@pytest.mark.slow
def test_the_parts_with_batches_run(tiny, tmp_path):
    options = "--rounds 1 --batch-sizes 3 --batch-tokens 4 --classifications 3 --engines ours"
    options += " --parts batches short-beside-long"
    places = ["--model", tiny("llama").ir, "--json", tmp_path / "results.json"]
    done = run_script("bench_llm.py", *places, *options.split())
    assert done.returncode == 0, done.stderr
    assert [bool(row[0]) for row in first_table(done.stdout).values()] == [True] * 3


def test_an_instruction_set_that_the_cpu_lacks_is_refused(scripts, monkeypatch, capsys):
    command = importlib.import_module("bench_llm")
    monkeypatch.setattr(sys, "argv", ["bench_llm.py", "--isa", "AVX2"])
    monkeypatch.setitem(scripts.machine.__cpu_features__, "AVX2", True)
    assert command.parse_arguments().isa == "AVX2"
    monkeypatch.setitem(scripts.machine.__cpu_features__, "AVX2", False)
    with pytest.raises(SystemExit):
        command.parse_arguments()
    assert "AVX2 was not found" in capsys.readouterr().err


def test_llama_cpp_may_not_use_more_than_the_instruction_set(scripts):
    check = scripts.lineup.check_llama_build
    check("AVX2", "AVX = 1 | AVX2 = 1 | AVX512 = 0")
    check("AVX2_VNNI", "AVX_VNNI = 1 | AVX2 = 1")
    for isa, info in (("AVX2", "AVX_VNNI = 1"), ("AVX2_VNNI", "AVX512_VNNI = 1")):
        with pytest.raises(PipelineError, match=f"more than {isa}"):
            check(isa, info)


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
