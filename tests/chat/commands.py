"""Starting the chat as a user would."""

import os
import subprocess
import sys

THINKING_TEMPLATE = (
    "{{ messages[-1].content }}<think>{% if enable_thinking is false %}</think>{% endif %}"
)


def command(model, *arguments):
    """Replies are twelve tokens long, unless ``arguments`` says otherwise."""
    base = ["--model", model, "--device", "CPU", "--max-new-tokens", 12]
    return [sys.executable, "-m", "pipeline.chat", *map(str, [*base, *arguments])]


def run(model, *arguments, stdin="", **environment):
    return subprocess.run(
        command(model, *arguments),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        timeout=120,
    )
