import shutil

import pytest

from pipeline import StaticLLMPipeline
from pipeline.cli import printable


@pytest.fixture(scope="package")
def model(tiny):
    return tiny("llama").ir


@pytest.fixture(scope="package")
def expected(model):
    """What the API answers, as the chat prints it, when the user and the model alternate."""
    llm = StaticLLMPipeline(model, "CPU")

    def answer(*questions, system=None):
        messages = [{"role": "system", "content": system}] if system else []
        for question in questions:
            messages.append({"role": "user", "content": question})
            messages.append(llm.generate(messages, max_new_tokens=12).message)
        return printable(messages[-1]["content"])

    yield answer
    llm.close()


@pytest.fixture
def with_template(model, tmp_path):
    """A copy of the model with another chat template, or with none."""

    def copy(source):
        folder = shutil.copytree(model, tmp_path / "model")
        (folder / "chat_template.jinja").unlink()
        if source:
            (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
        return folder

    return copy
