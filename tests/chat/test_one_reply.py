import json
import os
import subprocess

import pytest

from tests.chat.commands import THINKING_TEMPLATE, command, run


def line(text):
    return text.removesuffix("\n") + "\n"


def test_standard_output_holds_the_reply_alone(model, expected):
    result = run(model, "--prompt", "Hello", "--system", "Be brief", KVCOPY_BACKEND="copy_to")
    assert (result.returncode, result.stdout) == (0, line(expected("Hello", system="Be brief")))
    assert "on CPU, with a context of 1,024 tokens" in result.stderr
    assert "copy_to fallback" in result.stderr
    assert "standard input is not read" in result.stderr


def test_piped_input_is_one_message_whatever_the_locale(model, expected):
    result = run(model, stdin="café 你好\n/clear\n", PYTHONIOENCODING="ascii", LC_ALL="C")
    assert (result.returncode, result.stdout) == (0, line(expected("café 你好\n/clear")))


def test_empty_input_ends_well(model):
    result = run(model)
    assert (result.returncode, result.stdout) == (0, "")


def test_files_precede_the_question_and_show_progress(model, expected, tmp_path):
    text = "zq " * 200 + "end"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    result = run(model, "--file", tmp_path / "a.txt", "--file", "-", "--prompt", "Why", stdin="b")
    assert result.stdout == line(expected(f"File a.txt:\n\n{text}\n\nb\n\nWhy"))
    assert "Reading the prompt" in result.stderr


def test_a_reply_fits_the_schema(model, tmp_path):
    properties = {"sure": {"type": "boolean"}}
    schema = {"properties": properties, "required": ["sure"], "additionalProperties": False}
    (tmp_path / "s.json").write_text(json.dumps(schema | {"type": "object"}), encoding="utf-8-sig")
    result = run(model, "--json-schema", tmp_path / "s.json", "--max-new-tokens", 99, stdin="Hi")
    assert json.loads(result.stdout) in ({"sure": True}, {"sure": False})


def test_thinking_stays_off_standard_output(with_template):
    thinker = with_template(THINKING_TEMPLATE)
    assert run(thinker, "--prompt", "Hello", "--think").stdout == ""
    assert run(thinker, "--prompt", "Hello", "--no-think").stdout.strip()


def test_the_model_cannot_write_an_escape(model):
    escape = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]["ě"]
    result = run(model, "--prompt", "Hello", "--logit-bias", f"{escape}=100")
    assert result.stdout == "\\u001b" * 12 + "\n"


def test_a_base_model_continues_the_text(with_template):
    result = run(with_template(None), "--prompt", "The quick")
    assert result.returncode == 0
    assert result.stdout.strip()
    assert "no chat template" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", os.curdir], "config.json"),
        (["--temperature", "-1"], "temperature"),
        (["--logit-bias", "99999=1", "--prompt", ""], "logit_bias"),
        (["--file", "absent.txt"], "absent.txt"),
        (["--json-schema", __file__], "not valid JSON"),
        (["--prompt", "zq " * 600], "context holds 1,024"),
    ],
)
def test_a_mistake_gets_one_message(model, arguments, cause):
    result = run(model, *arguments, stdin="Hello")
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr.partition("Error: ")[2]
    assert "Traceback" not in result.stderr


def test_a_reader_that_leaves_ends_the_command_quietly(model):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(model, "--prompt", "Hello"), **pipes) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 141
