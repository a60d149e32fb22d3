"""lm-eval needs an older chardet than we do, so CI installs it last and then runs this file."""

import json

import pytest

from tests.serve.running import running
from tests.support.models import SMOLLM, real_model

lm_eval = pytest.importorskip("lm_eval")

ENDINGS = [" Paris", " a lazy dog", " the forest, then the sea", " one two three"]
BEGINNINGS = ["The capital of France is", "The fox jumps over", "It runs into", "Count:", "Hello"]


def test_multiple_choice_scores_are_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    import datasets
    from lm_eval.tasks import TaskManager

    rows = [{"text": t, "choices": ENDINGS, "label": n % 4} for n, t in enumerate(BEGINNINGS)]
    task = {
        "task": "endings",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
    }

    def evaluated(back_end, **arguments):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            back_end, arguments, tasks=[dict(task)], task_manager=manager, device="cpu"
        )
        answers = [each for row in found["samples"]["endings"] for each in row["filtered_resps"]]
        return json.dumps(found["results"]), *zip(*answers, strict=True)

    model = real_model(SMOLLM, "fp16")
    theirs = evaluated("hf", pretrained=str(model.checkpoint), dtype="float32")
    with running(model.ir, tmp_path) as server:
        url = f"{server.url}/v1/completions"
        ours = evaluated("local-completions", model=str(model.checkpoint), base_url=url)
    assert (ours[0], ours[2]) == (theirs[0], theirs[2])
    assert ours[1] == pytest.approx(theirs[1], abs=0.1)
