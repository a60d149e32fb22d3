"""Gets a whole conversation and its tools into the prompt, whatever the template reads."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.text.messages import QUOTED, checked_copy, normalise
from pipeline.text.repairs import fitted, with_calls_as_text, with_results_from_user
from pipeline.text.template import ChatTemplate, TemplateArgs
from pipeline.text.tool_formats import GENERIC, TOOLS_SLOT, ToolFormat, as_json, format_for
from pipeline.text.tools import Tool

_GREETING = [{"role": "user", "content": "Hello"}]
_USUAL_SYSTEM = "You are a helpful assistant."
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

    @cached_property
    def tool_format(self) -> ToolFormat:
        return format_for(self._template.source_for([_PROBE]), self._shown([_PROBE], None))

    def encode(
        self,
        messages: Sequence[Message],
        tools: list[Tool],
        template_args: TemplateArgs,
        continues: bool = False,
    ) -> list[int]:
        """If it ``continues``, the prompt ends within the last message."""
        source = self._template.source_for(tools)
        chat = checked_copy(normalise(messages, source))
        for message in chat:
            message.pop(QUOTED, None)  # only a repair may set it
        end = secrets.token_hex(16) if continues else None
        if end:
            if chat[-1]["role"] != "assistant" or "tool_calls" in chat[-1]:
                raise InvalidInput("continue_final_message needs a last message of assistant text.")
            chat[-1]["content"] += f"{end} "
        uses_tools = tools or any("tool_calls" in m or m["role"] == "tool" for m in chat)
        form = self.tool_format if uses_tools else GENERIC
        # If our instructions teach the format, earlier calls must be written in that format too.
        is_taught = bool(tools and form.instructions)
        if is_taught or "tool_calls" not in source:
            chat = with_calls_as_text(chat, form)
            if is_taught or not (form.any_role or re.search(r"""(['"])tool\1""", source)):
                chat = with_results_from_user(chat)
        if tools and not form.is_shown_by_template:
            chat, tools = _with_tools(chat, tools, form), []
        if tools and not self._shown(tools, template_args):
            tools = list(map(_spelled_out, tools))
        chat = fitted(chat, lambda c: self._template.render(c, tools, template_args), form)
        return self._template.encode(chat, tools, template_args, end)

    def _shown(self, tools: list[Tool], template_args: TemplateArgs) -> bool:
        """Whether the template accepts these tools and puts them into the prompt."""
        try:
            text = self._template.render(_GREETING, tools, template_args)
        except InvalidInput:
            return False
        return tools[-1]["function"]["name"] in text


def _spelled_out(tool: Tool) -> Tool:
    """With the optional fields filled in, for templates that fail without them."""
    function = {"description": "", "parameters": {}} | tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function["parameters"]
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {name: _described(each) for name, each in properties.items()}
    return tool | {"function": function | {"parameters": parameters}}


def _described(schema: Any) -> dict[str, Any]:
    """With a description, and anyOf for a list of types or null, as Hermes's template needs."""
    described = {"description": ""} | (schema if isinstance(schema, dict) else {})
    if (types := described.get("type")) == "null" or isinstance(types, list):
        del described["type"]
        described.setdefault(
            "anyOf", [{"type": t} for t in ([types] if types == "null" else types)]
        )
    if isinstance(values := described.get("additionalProperties"), dict):
        described["additionalProperties"] = _described(values)
    return described


def _with_tools(chat: list[Message], tools: list[Tool], form: ToolFormat) -> list[Message]:
    has_system = chat[0]["role"] == "system"
    system = chat[0] if has_system else {"role": "system", "content": ""}
    if form.system_field:
        functions = as_json([tool["function"] for tool in tools])
        added = {"content": system["content"] or _USUAL_SYSTEM, form.system_field: functions}
    else:
        instructions = str(form.instructions).replace(TOOLS_SLOT, as_json(tools))
        added = {"content": "\n\n".join(filter(None, (system["content"], instructions)))}
    return [system | added, *chat[has_system:]]
