import pytest

from pipeline.device.call_out import CallOutExecutor
from tests.engine.helpers import load


@pytest.fixture(scope="package")
def shared(tiny):
    with load(tiny("llama").ir) as pipeline:
        yield pipeline


@pytest.fixture
def llm(shared):
    shared.reset()
    return shared


@pytest.fixture(scope="package")
def plain(tiny):
    """The same model without speculation, for the replies that ``llm`` should give."""
    with load(tiny("llama").ir, speculate=False) as pipeline:
        yield pipeline


@pytest.fixture
def calls(monkeypatch):
    """The tokens of each call to the model's layers."""
    seen, run = [], CallOutExecutor.run

    def recording(executor, call):
        seen.append([token for part in call.parts for token in part.token_ids])
        return run(executor, call)

    monkeypatch.setattr(CallOutExecutor, "run", recording)
    return seen
