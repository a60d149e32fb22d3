import pytest

from pipeline.runtime.stage import Stage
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
    seen, run = [], Stage.run

    def recording(stage, cache, tokens, *rest, **named):
        seen.append(list(tokens))
        return run(stage, cache, tokens, *rest, **named)

    monkeypatch.setattr(Stage, "run", recording)
    return seen
