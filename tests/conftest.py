import os
import shutil
from functools import partial

import pytest

from pipeline.device import block_attention
from pipeline.sources import child
from tests.support.models import SMOLLM, real_model, tiny_model

# Before torch is imported. Its idle threads spin, and take the core of the other worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def pipeline_cache(tmp_path_factory):
    """Keeps tests, and the commands that they start, out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE", str(folder))
        patch.delenv("PIPELINE_CACHE_LIMIT_GB", raising=False)
        yield folder


@pytest.fixture(scope="session", autouse=True)
def shared_attention_models():
    """They have no weights, and compiling them for every pipeline takes much of the time."""
    compiled = {}

    def once(compile_model, *arguments):
        # Some tests swap the builder for a faulty one.
        key = compile_model, block_attention.span_model, repr(arguments)
        compiled[key] = compiled.pop(key, None) or compile_model(*arguments)
        if len(compiled) > 120:  # each has threads, and with many more, freeing them is slow
            del compiled[next(iter(compiled))]
        return compiled[key]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_compile_rounding", "_compile_span"):
            patch.setattr(block_attention, name, partial(once, getattr(block_attention, name)))
        yield


@pytest.fixture(scope="session")
def tiny():
    """``tiny(family, weights=None, **config_overrides)`` gives ``.checkpoint`` and ``.ir``."""
    return tiny_model


@pytest.fixture(scope="session")
def smollm():
    return real_model(SMOLLM, "int8")


@pytest.fixture
def exports(tiny, monkeypatch):
    """Replaces the slow child with a copy of a ready IR, and lists the formats asked of it."""
    asked = []

    def run(name, source, output, *settings):
        asked.append(settings)
        shutil.copytree(tiny("llama", "int8").ir, output, dirs_exist_ok=True)

    monkeypatch.setattr(child, "run", run)
    return asked
