import json

import pytest

from pipeline.cli import printable
from tests.chat.commands import run

LINES = ['"Hello\u2028 there"', "", '{"id": 7, "prompt": "The fox"}', '[{"role": "usr"}]']
LINES += ['{"messages": [{"role": "user", "content": "Paris"}], "error": "kept"}']


def records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_a_file_is_answered_in_order_and_resumed_where_it_was_cut(model, expected, tmp_path):
    batch, output = tmp_path / "my prompts.jsonl", tmp_path / "my prompts.replies.jsonl"
    batch.write_text("\n".join(LINES), "utf-8-sig", newline="\r\n")
    done = run(model, "--batch", batch, "--system", "Be brief.")
    assert (done.returncode, done.stdout, "1 of the prompts failed" in done.stderr) == (1, "", True)
    first, second, bad, last = found = records(whole := output.read_text("utf-8"))
    assert [record["line"] for record in found] == [1, 3, 4, 5]
    for record, question in [(first, "Hello\u2028 there"), (second, "The fox"), (last, "Paris")]:
        assert printable(record["text"]) == expected(question, system="Be brief.")
    assert (second["id"], last["input_error"], "role" in bad["error"]) == (7, "kept", True)

    marked = whole.replace('"line": 1,', '"line": -1,')
    output.write_text(marked[: marked.index("\n") + 30], "utf-8")
    assert (
        "already answers 1 of the 4" in run(model, "--batch", batch, "--system", "Be brief.").stderr
    )
    assert output.read_text("utf-8") == marked
    assert (
        run(model, "--batch", batch, "--system", "Be brief.").returncode == 1
    )  # for the kept error
    assert "other than replies" in run(model, "--batch", batch, "--system", "Be long.").stderr
    assert output.read_text("utf-8") == marked


def test_piped_prompts_are_answered_on_standard_output(model, expected):
    [record] = records(run(model, "--batch", "-", stdin='"The fox"').stdout)
    assert printable(record["text"]) == expected("The fox")


@pytest.mark.parametrize(
    ("content", "cause"),
    [('"a"\nHello', "Line 2"), ('{"question": "a"}', "Line 1"), ('"a"', "other than replies")],
)
def test_a_mistake_is_named_before_the_model_loads_and_costs_no_file(tmp_path, content, cause):
    (batch := tmp_path / "prompts.jsonl").write_text(content, "utf-8")
    done = run(tmp_path / "no model", "--batch", batch, "--output", batch)
    assert (cause in done.stderr, batch.read_text("utf-8")) == (True, content)
