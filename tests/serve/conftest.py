import shutil
import sys

import pytest

from pipeline import StaticLLMPipeline
from tests.serve.running import running
from tests.support.checkpoints import CHAT_TEMPLATE

KEY = "a-key-for-tests"
THINKING = r"{{- '<think>\n' if enable_thinking else '' }}"


@pytest.fixture(scope="package")
def model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny-llama"
    shutil.copytree(tiny("llama", max_position_embeddings=32768).ir, folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + THINKING, encoding="utf-8")
    return folder


@pytest.fixture(scope="package")
def llm(model):
    """The reference: the same model with no server in between."""
    with StaticLLMPipeline(model, "CPU", max_context=32768) as llm:
        yield llm


@pytest.fixture(scope="package")
def server(model, tmp_path_factory):
    with running(model, tmp_path_factory.mktemp("server"), "--max-context=32768") as server:
        yield server


@pytest.fixture(scope="package")
def configured(model, tmp_path_factory):
    """A server on which no option has its default."""
    arguments = [
        "--max-context=32768",
        "--max-queue=2",
        "--keep-alive=0.01",
        "--spare-cache-mb=0",
        "--allow-host=models.test",
        "--allow-origin=http://localhost:3000",
    ]
    with running(model, tmp_path_factory.mktemp("configured"), *arguments, key=KEY) as server:
        yield server


@pytest.fixture(scope="package")
def acting(model, tmp_path_factory):
    """A server whose model calls a tool, and then answers with its result."""
    command = [sys.executable, "-m", "tests.serve.actor", "--device", "CPU"]
    with running(
        model, tmp_path_factory.mktemp("acting"), "--max-context=4096", command=command
    ) as server:
        yield server
