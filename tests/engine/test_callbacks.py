"""The plugin calls Python in the middle of a step. Signals, errors, threads and exit survive it."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.device import call_out
from tests.engine.helpers import GREEDY, cold, load, outcome, random_ids

PROMPT = random_ids(300)
SHORT = GREEDY | {"max_new_tokens": 8}


class OwnError(Exception):
    pass


def during_attention(monkeypatch, action):
    attend = call_out.attend
    monkeypatch.setattr(call_out, "attend", lambda *given: (attend(*given), action()))


def test_an_error_in_a_call_out_is_not_lost_on_a_single_core(tiny, monkeypatch):
    llm = load(tiny("llama").ir, properties={"INFERENCE_NUM_THREADS": 1})
    llm.generate(PROMPT[:100], max_new_tokens=1)
    during_attention(monkeypatch, lambda: {}["absent"])
    with pytest.raises(KeyError):
        llm.generate(PROMPT, max_new_tokens=1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, OwnError])
def test_an_error_in_a_call_out_arrives_as_it_is_and_loses_nothing(llm, plain, error):
    def fail():
        raise error

    llm.generate(PROMPT[:100], max_new_tokens=1)
    with pytest.MonkeyPatch.context() as patch:
        during_attention(patch, fail)
        with pytest.raises(error):
            llm.generate(PROMPT)
    reply = llm.generate(PROMPT, **SHORT)
    assert (reply.cached_tokens, outcome(reply)) == (100, outcome(cold(plain, PROMPT, **SHORT)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.kill to send a signal")
def test_a_signal_at_any_moment_raises_what_its_handler_raises(llm, plain):
    def handler(number, frame):
        raise OwnError

    expected = outcome(cold(plain, PROMPT, **SHORT))
    llm.generate(PROMPT, **SHORT)
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        for number in range(60):
            timer = threading.Timer(number / 7000, os.kill, [os.getpid(), signal.SIGTERM])
            with pytest.raises(OwnError):
                timer.start()
                for _ in range(1000):
                    llm.generate(PROMPT[: 200 + number], max_new_tokens=50, **GREEDY)
            timer.join()
        assert outcome(llm.generate(PROMPT, **SHORT)) == expected
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_the_switch_interval_is_short_only_during_a_step(llm, monkeypatch):
    own, seen = sys.getswitchinterval(), []
    during_attention(monkeypatch, lambda: seen.append(sys.getswitchinterval()))
    for _ in llm.stream([5, 6], **SHORT):
        assert sys.getswitchinterval() == own
    assert 0 < max(seen) < own / 100


def test_several_pipelines_run_at_once(tiny):
    own = sys.getswitchinterval()
    pipelines = [load(tiny(family).ir) for family in ("llama", "gpt2", "llama")]

    def reply(llm):
        return outcome(cold(llm, PROMPT, **GREEDY, max_new_tokens=60))

    with ThreadPoolExecutor(len(pipelines)) as pool:
        together = list(pool.map(reply, pipelines))
    assert together == list(map(reply, pipelines))
    assert sys.getswitchinterval() == own


ENDINGS = {
    "a stream left open": "stream = llm.stream([5]); next(stream)",
    "a first use at exit": "atexit.register(use)",
    "a thread that outlives main": "threading.Timer(0.2, use).start()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_interpreter_exits_cleanly(tiny, ending):
    program = (
        "import atexit, sys, threading; from pipeline import StaticLLMPipeline\n"
        "llm = StaticLLMPipeline(sys.argv[1], 'CPU')\n"
        "use = lambda: llm.generate([5], max_new_tokens=3)\n"
    )
    command = [sys.executable, "-c", program + ENDINGS[ending], tiny("llama").ir]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the plugin change the stack")
def test_a_signal_is_handled_after_pipelines_have_gone_oldest_first(tiny):
    program = """
import gc, signal, sys
from pipeline import StaticLLMPipeline
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
pipelines = [StaticLLMPipeline(sys.argv[1], "CPU") for _ in range(2)]
while pipelines:
    pipelines.pop(0).generate([5, 6], max_new_tokens=1)
    gc.collect()
signal.raise_signal(signal.SIGUSR1)
"""
    done = subprocess.run([sys.executable, "-c", program, tiny("llama").ir], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"handled\n")
