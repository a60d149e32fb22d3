"""Gets tools, earlier calls and their results into the prompt, whatever the template reads."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.text.messages import checked_copy, normalise
from pipeline.text.template import ChatTemplate, TemplateArgs
from pipeline.text.tool_formats import TOOLS_SLOT, ToolFormat, format_for
from pipeline.text.tools import Tool

# Given a bare or tagged result, SmolLM2-1.7B-Instruct repeats its call instead of answering.
_RESULT = "The function returned:\n{}\n\n"
_AFTER_RESULTS = "Use this to answer my question in plain text."

_PROBE: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class ToolTemplate:
    """A chat template, with what it would drop written into the messages instead."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def format(self) -> ToolFormat:
        probed = self._template.render([{"role": "user", "content": "Hello"}], [_PROBE])
        found = format_for(self._template.source_for([_PROBE]), "probe_tool" in probed)
        if found is None:
            raise InvalidInput(
                "This model's chat template has no format for tools that is known here. Leave out "
                "tools and tool messages, or use a Qwen, Hermes, Llama 3.1+ or SmolLM2 model."
            )
        return found

    def encode(
        self, messages: Sequence[Message], tools: list[Tool], template_args: TemplateArgs
    ) -> list[int]:
        source = self._template.source_for(tools)
        chat = normalise(messages, source)
        if "tool_calls" not in source and any("tool_calls" in message for message in chat):
            chat = [_with_calls_as_text(message, self.format) for message in checked_copy(chat)]
        knows_results = "tool_calls" in source or re.search(r"""(['"])tool\1""", source)
        if not knows_results and any(message["role"] == "tool" for message in chat):
            chat = _with_results_from_user(chat)
        if tools and self.format.instructions:
            chat, tools = _with_instructions(chat, tools, self.format.instructions), []
        return self._template.encode(chat, tools or None, template_args)


def _with_calls_as_text(message: Message, form: ToolFormat) -> Message:
    calls = [call.get("function", call) for call in message.pop("tool_calls", ())]
    if calls:
        written = (form.separator or "\n").join(
            _json({"name": call["name"], form.arguments_key: call["arguments"]}) for call in calls
        )
        block = form.opener + form.before + written + form.after + form.closer
        message["content"] = "\n".join(filter(None, (message["content"], block)))
    return message


def _with_results_from_user(chat: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, run in groupby(chat, lambda message: message["role"]):
        if role == "tool":
            results = "".join(_RESULT.format(message["content"]) for message in run)
            merged.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            merged += run
    return merged


def _with_instructions(chat: list[Message], tools: list[Tool], instructions: str) -> list[Message]:
    system = instructions.replace(TOOLS_SLOT, _json(tools))
    if chat[0]["role"] == "system":
        system, chat = f"{chat[0]['content']}\n\n{system}", chat[1:]
    return [{"role": "system", "content": system}, *chat]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
