"""Gets a whole conversation and its tools into the prompt, whatever the template reads."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.text.messages import QUOTED, checked_copy, normalise
from pipeline.text.repairs import as_json, fitted, with_calls_as_text, with_results_from_user
from pipeline.text.template import ChatTemplate, TemplateArgs
from pipeline.text.tool_formats import HERMES, TOOLS_SLOT, ToolFormat, format_for
from pipeline.text.tools import Tool

_GREETING = [{"role": "user", "content": "Hello"}]
_PROBE: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class PromptBuilder:
    """A chat template, with what it would refuse or drop written in a form that it takes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @property
    def tool_format(self) -> ToolFormat:
        if self._known_format is None:
            raise InvalidInput(
                "This model's chat template has no format for tools that is known here. Leave out "
                "tools, or use a Qwen, Hermes, Llama 3.1+ or SmolLM2 model."
            )
        return self._known_format

    def encode(
        self, messages: Sequence[Message], tools: list[Tool], template_args: TemplateArgs
    ) -> list[int]:
        def call_format() -> ToolFormat:
            return self._known_format or HERMES

        source = self._template.source_for(tools)
        chat = checked_copy(normalise(messages, source))
        for message in chat:
            message.pop(QUOTED, None)  # only a repair may set it
        if "tool_calls" not in source:
            chat = with_calls_as_text(chat, call_format)
            if not re.search(r"""(['"])tool\1""", source):
                chat = with_results_from_user(chat)
        if tools and (instructions := self.tool_format.instructions):
            chat, tools = _with_instructions(chat, tools, instructions), []
        if tools and not self._shown(tools, template_args):
            tools = list(map(_spelled_out, tools))
        chat = fitted(chat, lambda c: self._template.render(c, tools, template_args), call_format)
        return self._template.encode(chat, tools, template_args)

    @cached_property
    def _known_format(self) -> ToolFormat | None:
        return format_for(self._template.source_for([_PROBE]), self._shown([_PROBE], None))

    def _shown(self, tools: list[Tool], template_args: TemplateArgs) -> bool:
        try:
            text = self._template.render(_GREETING, tools, template_args)
        except InvalidInput:
            return False
        return tools[-1]["function"]["name"] in text


def _spelled_out(tool: Tool) -> Tool:
    """With all that OpenAI lets a tool leave out, for templates that read it unasked."""
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function["parameters"]
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {name: _described(each) for name, each in properties.items()}
    return tool | {"function": function | {"parameters": parameters}}


def _described(schema: Any) -> dict[str, Any]:
    """Hermes's template can name neither a list of types nor null."""
    described = {"description": ""} | (schema if isinstance(schema, dict) else {})
    if (types := described.get("type")) == "null" or isinstance(types, list):
        del described["type"]
        described.setdefault(
            "anyOf", [{"type": t} for t in ([types] if types == "null" else types)]
        )
    if isinstance(values := described.get("additionalProperties"), dict):
        described["additionalProperties"] = _described(values)
    return described


def _with_instructions(chat: list[Message], tools: list[Tool], instructions: str) -> list[Message]:
    system = instructions.replace(TOOLS_SLOT, as_json(tools))
    if chat[0]["role"] == "system":
        system, chat = f"{chat[0]['content']}\n\n{system}", chat[1:]
    return [{"role": "system", "content": system}, *chat]
