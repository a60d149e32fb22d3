"""Writes the grammar of a whole reply: thinking, then JSON, tool calls or free text."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.text.schema import schema_rule
from pipeline.text.thinking import CLOSE, OPEN, Thinking
from pipeline.text.tools import ToolUse

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


def reply_grammar(
    json_schema: Mapping[str, Any] | None, tools: ToolUse | None, thinking: Thinking
) -> str:
    """In llguidance's dialect of Lark. Needs a schema, tools or both."""
    thought = {
        Thinking.POSSIBLE: f"({_literal(OPEN)} thought GAP?)?",
        Thinking.OPEN: "thought GAP?",
        Thinking.OVER: "",
    }[thinking]
    rules = {
        "start": f"{thought} answer",
        "thought[lazy]": f"TEXT {_literal(CLOSE)}",
        "TEXT": "/(?s:.*)/",
        "GAP": r"/\n{1,2}/",
    }
    if json_schema is not None:
        rules["value"] = schema_rule(json_schema, "json_schema")
    if tools is None:
        rules["answer"] = "value"
    else:
        rules |= _call_rules(tools)
        opener = _literal(tools.format.opener)
        if tools.required:
            rules["answer"] = f"{opener} calls"
        elif json_schema is not None:
            rules["answer"] = f"value | {opener} calls"
        else:
            rules |= _free_text_rules(tools, thinking)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _call_rules(tools: ToolUse) -> dict[str, str]:
    form = tools.format
    rules = {}
    for index, (name, function) in enumerate(tools.functions.items()):
        # Cut as JSON is: the lexer never backs out of a longer literal into a JSON answer.
        head = ("{", '"name"', ": ", f'"{name}"', ", ", f'"{form.arguments_key}"', ": ")
        arguments = schema_rule(_arguments_schema(function), f"The schema of {name!r}")
        rules[f"call_{index}"] = " ".join([*map(_literal, head), arguments, _literal("}")])
    rules["call"] = " | ".join(rules)
    more = f"({_literal(form.separator)} call)*" if tools.parallel and form.separator else ""
    rules["calls"] = f"{_literal(form.before)} call {more} {_literal(form.after + form.closer)}"
    return rules


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """Like a signature, a plain list of properties admits no other arguments."""
    schema = {"type": "object", **function.get("parameters", {"properties": {}})}
    if "properties" in schema and _COMBINERS.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _free_text_rules(tools: ToolUse, thinking: Thinking) -> dict[str, str]:
    """Any text until it opens a call. A call that is only thought of does not count."""
    if not tools.format.opener:
        return {"start": "PROSE | calls", "PROSE": r"/\s*([^{\s](?s:.*))?/"}
    opening = f"TEXT {_literal(tools.format.opener)}"
    if thinking is not Thinking.OVER:
        begun = rf"/\s*/ {_literal(OPEN)} " if thinking is Thinking.POSSIBLE else ""
        opening = f"({opening}) & ~({begun}~(TEXT {_literal(CLOSE)} TEXT))"
    return {"start": "TEXT | opening calls", "opening[lazy]": opening}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
