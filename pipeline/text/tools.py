"""The tools that a request offers, and what the model may do with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.text.schema import check_json
from pipeline.text.tool_formats import ToolFormat

MAX_TOOLS = 256
MAX_TOOLS_CHARACTERS = 1_000_000
NAME = r"[\w.:/-]{1,128}"

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}


def checked_tools(tools: Any) -> list[Tool]:
    """The tools in OpenAI's shape. A bare description is accepted too, and a Python function."""
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InvalidInput(f"tools must be a list of at most {MAX_TOOLS} tools.")
    if any(map(callable, tools)):
        from pipeline.text.python_types import tool_of  # pydantic is slow to import

        tools = [tool_of(tool) if callable(tool) else tool for tool in tools]
    check_json(tools, "tools", MAX_TOOLS_CHARACTERS)
    checked: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict) or tool.get("type", "function") != "function":
            raise InvalidInput(f'tools[{index}] must be {{"type": "function", "function": ...}}.')
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not re.fullmatch(NAME, name):
            raise InvalidInput(
                f"tools[{index}] needs a name of 1 to 128 letters, digits or _ . : / - characters."
            )
        if name in checked:
            raise InvalidInput(f"Two tools are named {name!r}. Rename one.")
        function = {key: value for key, value in function.items() if value is not None}
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InvalidInput(f"The parameters of {name!r} must be the JSON schema of an object.")
        if not isinstance(function.get("description", ""), str):
            raise InvalidInput(f"The description of {name!r} must be a string.")
        checked[name] = {"type": "function", "function": function}
    return list(checked.values())


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat
    functions: dict[str, dict[str, Any]]  # those that may be called, by name
    required: bool
    parallel: bool

    @classmethod
    def of(
        cls,
        tools: Sequence[Tool],
        format: ToolFormat,
        choice: str | Mapping[str, str],
        parallel: bool,
    ) -> ToolUse:
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        if isinstance(choice, Mapping):
            name = choice["name"]
            if name not in functions:
                raise InvalidInput(
                    f"tool_choice names {name[:128]!r}, which is not among the tools. "
                    f"Use one of: {', '.join(functions)}."
                )
            functions, parallel = {name: functions[name]}, False
        return cls(format, functions, choice != "auto", parallel and format.separator is not None)
