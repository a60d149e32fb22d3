"""``static-llm tune``, on tiny models."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from pipeline import StaticLLMPipeline, StorageError
from pipeline.drafting import head_file
from pipeline.store import Store
from pipeline.tuning import fitting, run, schedule
from pipeline.tuning.corpus import Corpus
from tests.drafting.test_heads import HEAD, MODEL, error_of, tables_of
from tests.engine.helpers import GREEDY, engine_of, outcome, random_ids


def command(*arguments):
    arguments = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_the_command_fits_a_head_that_is_then_used(tiny, tmp_path):
    model = tiny("gpt2").ir
    done = command("tune", "--model", model, "--minutes", 0.05, "--cache-dir", tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"[\d.]+ tokens a step, and [\d.]+ times the speed", done.stdout)
    assert not list(tmp_path.glob(".tuning/*/*"))
    tuned, plain = (
        StaticLLMPipeline(model, "CPU", cache_dir=tmp_path, speculate=on) for on in (True, False)
    )
    assert (tuned.draft, plain.draft) == ("its tuned draft head", None)
    replies = (llm.generate(random_ids(9), max_new_tokens=30, **GREEDY) for llm in (tuned, plain))
    assert outcome(next(replies)) == outcome(next(replies))


@pytest.mark.slow
def test_an_interrupted_run_goes_on_in_either_part_and_builds_on_an_earlier_head(
    tiny, tmp_path, monkeypatch
):
    options = {"model": tiny("llama").ir, "cache_dir": tmp_path}
    monkeypatch.setattr(schedule, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        fitting.Fit, "score", lambda fit: fit.optimiser.steps
    )  # so that each fit is kept
    earlier = run.tune(options, 0.001, 0, lambda doing, seconds: None)
    seen = []

    def stopping_at(part, count):
        def progress(doing, seconds):
            seen.append((doing, seconds))
            if sum(earlier.startswith(part) for earlier, _ in seen) == count:
                with pytest.raises(StorageError, match="Another process is tuning"):
                    run.tune(options, 1, 8, progress)
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run.tune(options, minutes, 7, progress)
        (file,) = tmp_path.glob(".tuning/*/state.json")
        return file.parent, json.loads(file.read_bytes())

    minutes = 10
    folder, first = stopping_at("Writing", 2)
    before = Corpus(folder, 64, first["rows"]).tokens()
    with (folder / "tokens.bin").open("ab") as stream:
        stream.write(b"half a row")
    _, second = stopping_at("Writing", 4)
    tokens = Corpus(folder, 64, second["rows"]).tokens()
    assert np.array_equal(tokens[: len(before)], before)
    assert tokens[len(before), 1] == 0 and tokens.max() < 512

    monkeypatch.setattr(run, "_WRITING_SHARE", 0)
    _, third = stopping_at("Fitting", 3)
    assert third["rows"] == second["rows"] and third["fitting_seconds"] > 0
    seen.clear()
    monkeypatch.setattr(run, "_FITTING_SHARE", 1)
    tuned = run.tune(options, minutes, 7, lambda *report: seen.append(report))
    assert sum(doing.startswith("Fitting") for doing, _ in seen) == run._MOST_EPOCHS - 2
    made_with = head_file.read(tuned.file).made_with
    assert (made_with["seed"], made_with["after"]["seed"]) == (7, 0)
    assert tuned.tokens == earlier.tokens + third["rows"]
    heads = [entry.path for entry in Store(tmp_path).entries() if entry.kind == "heads"]
    assert heads == [tuned.file.parent]


@pytest.mark.parametrize(("tokens", "stays"), [(10**7, True), (1, False)])
def test_a_little_text_hardly_changes_a_head_that_has_seen_much(tmp_path, tokens, stays):
    corpus, features = Corpus(tmp_path, 32, 0), np.random.default_rng(0).standard_normal((300, 96))
    corpus.append(features.astype(np.float32), random_ids(300))
    earlier = replace(head_file.read(HEAD), made_with={"tokens": tokens})
    with StaticLLMPipeline(MODEL, "CPU") as llm:
        fit = fitting.Fit(earlier.shape, corpus, tables_of(llm), 0, earlier)
        for _ in range(10):
            fit.step(done=0)
        head_file.write(file := tmp_path / "head.safetensors", fit.head({}))

    def first_logits(head):
        with StaticLLMPipeline(MODEL, "CPU", draft=head) as llm:
            return (
                engine_of(llm).sources.predictor.new_chain().first(random_ids(9), features).copy()
            )

    assert (error_of(first_logits(file), first_logits(HEAD)) < 0.05) == stays


@pytest.mark.parametrize("fault", ["diverges", "scores less"])
def test_a_fit_that_goes_wrong_leaves_the_head_that_the_model_has(tmp_path, monkeypatch, fault):
    head = replace(head_file.read(HEAD), made_with={"tokens": 1})
    file = run._keep(head, Store(tmp_path), "key", "name")
    if fault == "diverges":
        monkeypatch.setattr(fitting, "_RATES", (np.nan, 0.003))
    else:
        monkeypatch.setattr(fitting.Fit, "score", lambda fit: -fit.optimiser.steps)
    tuned = run.tune({"model": MODEL, "cache_dir": tmp_path}, 0.01, 0, lambda *report: None)
    assert (tuned.is_new, list(tmp_path.glob("heads/*/*.safetensors"))) == (False, [file])


def test_a_corpus_that_has_lost_its_end_keeps_its_whole_rows(tmp_path):
    Corpus(tmp_path, 4, 0).append(np.ones((5, 12), np.float32), [1, 2, 3, 4, 5])
    os.truncate(tmp_path / "features.bin", 3 * 24 + 5)
    assert Corpus(tmp_path, 4, 5).tokens()[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "arguments", [["tune", "--minutes", "nan"], ["tune", "--seed", "-1"], ["tuen"], []], ids=str
)
def test_bad_arguments_get_the_usage(arguments):
    done = command(*arguments)
    assert (done.returncode, done.stderr[:17]) == (2, "usage: static-llm")
