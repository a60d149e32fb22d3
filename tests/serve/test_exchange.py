"""In one process, where a test can act at an exact model call."""

import asyncio
import json
import threading

import pytest

from pipeline import NumericalError
from pipeline.api import DiskCache
from pipeline.device.call_out import CallOutExecutor
from pipeline.serve.exchange import Exchange
from pipeline.serve.jobs import Jobs
from pipeline.serve.models import Models
from pipeline.serve.protocols.completions import CompletionRequest, TextCompletions
from tests.serve.running import PATIENCE


class Client:
    def __init__(self, llm, prompt, streaming):
        self._models = Models(lambda stored: llm, DiskCache(None), 2**40, llm.name)
        self._request = CompletionRequest(
            prompt=prompt, stream=streaming, max_tokens=40, ignore_eos=True
        )
        self.sent, self._ended = [], threading.Event()

    async def ask(self):
        self._loop, self._gone = asyncio.get_running_loop(), asyncio.Event()
        exchange = Exchange(TextCompletions(self._request), self._models, Jobs(0), PATIENCE)
        await exchange({"type": "http", "path": "/v1/completions"}, self._receive, self._send)
        self._ended.set()

    def leave(self):
        self._loop.call_soon_threadsafe(self._gone.set)
        self._ended.wait(PATIENCE)

    async def _receive(self):
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        self.sent.append(message)


@pytest.fixture
def at_third_call(llm, monkeypatch):
    def install(action):
        calls, run = [], CallOutExecutor.run

        def counted(*arguments):
            calls.append(None)
            if len(calls) == 3:
                action()
            return run(*arguments)

        monkeypatch.setattr(CallOutExecutor, "run", counted)
        return calls

    llm.reset()
    return install


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("length", [2, 900], ids=["decode", "prefill"])
def test_no_model_call_follows_a_disconnect(llm, at_third_call, streaming, length):
    client = Client(llm, [5] * length, streaming)
    calls = at_third_call(client.leave)
    asyncio.run(client.ask())
    llm.reset()  # waits for the step that is under way
    assert len(calls) == 3


@pytest.mark.parametrize("streaming", [False, True])
def test_a_failing_model_gives_an_error_and_the_next_request_works(llm, at_third_call, streaming):
    def fail():
        raise NumericalError

    at_third_call(fail)
    unlucky, following = Client(llm, "Hello", streaming), Client(llm, "Hello", False)
    for client in (unlucky, following):
        asyncio.run(client.ask())
    assert unlucky.sent[0]["status"] == (200 if streaming else 500)
    last = unlucky.sent[-1]["body"].rpartition(b"data: ")[2]
    assert json.loads(last)["error"]["message"] == str(NumericalError())
    assert json.loads(following.sent[-1]["body"])["usage"]["completion_tokens"] == 40
