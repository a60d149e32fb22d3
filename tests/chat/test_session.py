import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from pipeline import Cancelled, StaticLLMPipeline
from pipeline.chat.display import Display
from pipeline.chat.session import Session
from pipeline.device.call_out import CallOutExecutor


@pytest.mark.parametrize("earlier", [[], ["Hello"]], ids=["empty chat", "one turn"])
def test_a_cancelled_read_is_not_saved(model, tmp_path, monkeypatch, earlier):
    llm, display = StaticLLMPipeline(model, "CPU"), Display()
    session = Session(llm, display, {"max_new_tokens": 4}, system=None)
    for question in earlier:
        session.ask(question)
    with monkeypatch.context() as patch, pytest.raises(Cancelled):
        patch.setattr(display, "progress", lambda done, total: done > 100 and session.cancel.set())
        session.read("a secret " * 50)
    assert llm.kv_layout().tokens > 100
    session.cancel.clear()

    session.save(tmp_path / "chat")
    saved = llm.restore(tmp_path / "chat")
    assert len(saved.messages) == 2 * len(earlier)
    next_prompt = llm.encode([*saved.messages, {"role": "user", "content": ""}])
    assert saved.token_ids == (next_prompt if earlier else [])


def test_leaving_does_not_wait_for_every_model_to_be_prepared(model, monkeypatch):
    llm = StaticLLMPipeline(model, "CPU")
    session = Session(llm, Display(), {}, system=None)
    loading, loaded, load = Event(), [], CallOutExecutor._compile

    def load_until_someone_waits(executor, part):
        loaded.append(part)
        loading.set()
        deadline = time.monotonic() + 10  # reached only by a failure
        while llm._driver.nobody_waits() and time.monotonic() < deadline:
            time.sleep(0.001)
        return load(executor, part)

    monkeypatch.setattr("pipeline.device.call_out._COMPILING_AT_ONCE", 1)
    monkeypatch.setattr(CallOutExecutor, "_compile", load_until_someone_waits)
    with ThreadPoolExecutor(1) as background:
        preparing = background.submit(session.prepare)
        assert loading.wait(60)
        session.close()
        preparing.result()
    assert len(loaded) == 1


def test_a_file_that_is_dropped_is_named(model, capsys):
    session = Session(
        StaticLLMPipeline(model, "CPU", max_context=256), Display(), {"max_new_tokens": 4}, None
    )
    session.read("File notes.txt:\n\n" + "The fox. " * 20)
    for _ in range(10):
        session.ask("Hello")
    assert capsys.readouterr().err.count("no longer sees notes.txt") == 1


def test_undoing_a_question_that_was_stopped_keeps_the_turn_before(model, capsys):
    session = Session(StaticLLMPipeline(model, "CPU"), Display(), {"max_new_tokens": 4}, None)
    session.ask("Hello")
    session.cancel.set()
    with pytest.raises(Cancelled):
        session.ask("Hello")
    for turns in ("1 turn", "0 turns"):
        session.undo()
        session.show_stats()
        assert turns in capsys.readouterr().err
