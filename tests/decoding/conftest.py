import functools

import pytest

from tests.decoding.scripted import HERMES, Scripted
from tests.text.vocabularies import pair


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """``scripted(template, kind)`` pairs a chat template with a kind of tokenizer."""

    @functools.cache
    def make(template=HERMES, kind="qwen"):
        return Scripted(pair(kind).ours, template, tmp_path_factory.mktemp("template"))

    return make
