"""JSON schemas of Python classes and functions, by pydantic."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from pipeline.errors import InvalidInput


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # each would only repeat a name in the prompt


def schema_of(described: Any) -> dict[str, Any]:
    """Of a class's fields or a function's arguments, with no room for others."""
    try:
        schema = TypeAdapter(described).json_schema(schema_generator=_WithoutTitles)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError, TypeError) as error:
        cause = str(error).partition("\n")[0].partition(". Set `")[0]
        raise InvalidInput(f"{_name(described)} has no JSON schema: {cause}.") from None
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def tool_of(function: Callable[..., Any]) -> dict[str, Any]:
    if not hasattr(function, "__name__"):
        raise InvalidInput(f"A tool needs a name, and this {_name(function)} has no __name__.")
    description = inspect.cleandoc(function.__doc__ or "") or None
    return {"name": _name(function), "description": description, "parameters": schema_of(function)}


def _name(described: object) -> str:
    return getattr(described, "__name__", type(described).__name__)
