import functools

import pytest

from pipeline.sources import ModelFiles
from pipeline.sources.files import DETOKENIZER, GRAPH, TOKENIZER, WEIGHTS
from pipeline.store import Store
from tests.decoding.scripted import HERMES, Scripted
from tests.text.vocabularies import KINDS, export


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """``scripted(template, kind)`` pairs a chat template with a kind of tokenizer."""

    @functools.cache
    def files(kind):
        folder = tmp_path_factory.mktemp(kind)
        export(KINDS[kind](), folder)
        paths = (folder / name for name in (GRAPH, WEIGHTS, TOKENIZER, DETOKENIZER))
        return ModelFiles(kind, folder, *paths, {}, {}, kind)

    @functools.cache
    def make(template=HERMES, kind="qwen"):
        return Scripted(files(kind), Store(), template, tmp_path_factory.mktemp("template"))

    return make
