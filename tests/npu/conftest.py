import shutil
from unittest.mock import patch

import pytest

from pipeline import StaticLLMPipeline
from tests.npu.helpers import WINDOWS, load


def _small_windows():
    return patch("pipeline.device.npu._WINDOWS", WINDOWS)


@pytest.fixture(scope="module")
def small_windows():
    with _small_windows():
        yield


@pytest.fixture(scope="session")
def filled_cache(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    with _small_windows():
        load(tiny("llama", "int8").ir, cache_dir=folder).close()
    StaticLLMPipeline(tiny("llama", "int8").ir, "CPU", cache_dir=folder).close()  # the fallback
    return folder


@pytest.fixture
def cache(filled_cache, small_windows, tmp_path):
    """A test's own cache, in which a tiny Llama has been compiled and has passed its check."""
    return shutil.copytree(filled_cache, tmp_path / "mon caché")
