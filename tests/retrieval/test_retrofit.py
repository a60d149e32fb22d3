"""``static-llm retrofit``, on a tiny model."""

import re
import shutil
import sys

import numpy as np
import pytest
import torch

from pipeline import InvalidInput, ModelUnavailable, UnsupportedModel
from pipeline.graph.retro_file import read_retrofit
from pipeline.retrieval.passages import Passages
from pipeline.tuning import retro_fitting, schedule
from pipeline.tuning.retrofit import DEFAULT_EMBEDDER, Retrofitted, retrofit
from tests.drafting.test_tune import command
from tests.engine.helpers import TOLERANCE, engine_of, load
from tests.retrieval.helpers import documents
from tests.support.models import tiny_encoder

pytestmark = pytest.mark.usefixtures("exports")


def run(model, texts, out, progress=lambda doing, seconds: None, minutes=1):
    options = {"model": model, "weights": None, "cache_dir": None}
    return retrofit(options, texts.items(), out, str(tiny_encoder()), minutes, 0, progress)


@pytest.mark.slow
def test_the_command_writes_a_folder_that_the_chat_reads(tiny, tmp_path):
    for name, text in documents(8).items():
        (file := tmp_path / "documents" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-16")
    model, out = tiny("llama").checkpoint, tmp_path / "documents" / "out"
    (out / ".unfinished").mkdir(parents=True)
    (out / "passages.json").write_text(
        "What an earlier run has left is no document. " * 20, "utf-8"
    )
    options = "--documents", tmp_path / "documents", "--embedding-model", tiny_encoder()
    done = command("retrofit", model, *options, "--minutes", 0.1, out)
    assert re.search(r"Indexed 8 documents.*\n.*the loss is", done.stdout), done.stderr
    assert {file.name for file in out.iterdir()} == {
        "layers.safetensors",
        "passages.json",
        "chunks.npy",
        "index.usearch",
    }
    prompt = "--prompt", documents(1)["notes/0.txt"], "--max-new-tokens", 3
    chat = command("chat", model, "--retrieval", out, *prompt)
    assert re.search(r"Drew on: \d.txt", chat.stderr), chat.stderr
    assert "is in use" in command("retrofit", "--model", model, *options, out).stderr


@pytest.mark.slow
def test_an_interrupted_run_goes_on_and_reads_no_forbidden_document(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_CHECKPOINT_SECONDS", -1)
    model, texts, out, seen = tiny("llama").checkpoint, documents(12), tmp_path / "out", []
    texts["copy.txt"] = texts["notes/0.txt"]

    monkeypatch.setattr("pipeline.tuning.retrofit._CHUNKS_AT_ONCE", 16)

    def interrupting(doing, seconds):
        is_fourth_step = sum(each.startswith("Fitting") for each in seen) == 3
        seen.append(doing)
        if len(seen) == 2 or is_fourth_step:
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run(model, texts, out, interrupting)
    indexing = [each for each in seen if each.startswith("Indexing")]
    assert len(set(indexing)) == len(indexing) > 2
    assert out.stat().st_mode & 0o077 == 0 or sys.platform == "win32"
    with pytest.raises(InvalidInput, match="has no layers"):
        read_retrofit(out)

    fits, reads, losses, nearest = [], [], retro_fitting.RetroFit._losses, Passages.nearest
    found = []

    def noting_losses(fit, window, neighbours):
        fits.append((fit, fit.optimiser.steps))
        reads.append((window.start, torch.is_grad_enabled(), list(found)))
        found.clear()
        return losses(fit, window, neighbours)

    def noting_nearest(passages, *arguments):
        found.extend((result := nearest(passages, *arguments)).ids)
        return result

    monkeypatch.setattr(retro_fitting.RetroFit, "_losses", noting_losses)
    monkeypatch.setattr(Passages, "nearest", noting_nearest)
    seen.clear()
    assert run(model, texts, out, lambda doing, _: seen.append(doing)).documents == 12
    fit, first_step = fits[0]
    assert (first_step, any(each.startswith("Indexing") for each in seen)) == (3, False)
    held_out, document_of = set(read_retrofit(out).made_with["held_out"]), fit._passages.document_of
    for start, is_fitted, passages in reads:
        assert (document_of(start) in held_out) != is_fitted
        assert document_of(start) not in map(document_of, passages)
        assert not is_fitted or held_out.isdisjoint(map(document_of, passages))
    assert sum(len(passages) for *_, passages in reads) > 100

    with load(tiny("llama").ir, retrieval=out) as llm, torch.no_grad():
        ids = llm.encode(documents(13)["notes/12.txt"])[:96]
        neighbours = [engine_of(llm).retriever.find(ids[n : n + 32]).tokens for n in (0, 32, 64)]
        with fit.network.reading(fit._model, torch.tensor(np.stack(neighbours)).long()[None]):
            expected = fit._model(torch.tensor([ids])).logits[0].numpy()
        assert np.abs(llm.logits(ids) - expected).max() < TOLERANCE


def test_what_cannot_be_retrofitted_is_refused_and_leaves_nothing(tiny, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InvalidInput, match=r"at least 4 different documents.*There are 3"):
        run(tiny("llama").checkpoint, documents(3) | {"short": "Hello"}, out)
    with pytest.raises(ModelUnavailable, match="transformers checkpoint"):
        run(tiny("llama").ir, documents(8), out)
    with pytest.raises(UnsupportedModel, match="gpt2"):
        run(tiny("gpt2").ir, documents(8), out)
    assert not out.exists()


@pytest.mark.slow
def test_a_real_model_learns_to_read_its_neighbours(smollm, tmp_path, monkeypatch):
    """Each text comes twice, a little changed, and no model could guess it."""
    monkeypatch.setattr("pipeline.tuning.retrofit._HELD_OUT_EVERY", 4)
    monkeypatch.setattr("pipeline.tuning.retrofit._MOST_EPOCHS", 0.5)
    texts = {
        f"{copy}{name}": text + copy for name, text in documents(20, 70).items() for copy in "ab"
    }
    options = {"model": smollm.checkpoint, "weights": None, "cache_dir": None}
    monkeypatch.setattr(
        "pipeline.sources.child.run",
        lambda _, source, output, *rest: shutil.copytree(smollm.ir, output, dirs_exist_ok=True),
    )
    done = retrofit(options, texts.items(), tmp_path, DEFAULT_EMBEDDER, 2, 0, lambda *_: None)
    assert done.verdict == "The neighbours help."


@pytest.mark.parametrize(
    ("count", "others", "verdict"),
    [
        (10, (3, 3), "neighbours help."),
        (9, (3, 3), "too few"),
        (10, (3, 1), "not show"),
        (10, (2, 3), "not show"),
    ],
)
def test_the_neighbours_help_only_if_they_beat_shuffled_ones_and_the_base(count, others, verdict):
    losses = np.random.default_rng(0).normal([2, *others], 0.1, (count, 3))
    said = Retrofitted("", 0, 0, losses, False).verdict
    assert verdict in said
    assert said.startswith("The neighbours") == (verdict == "neighbours help.")
