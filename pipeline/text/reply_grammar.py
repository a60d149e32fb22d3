"""Writes the grammar of a whole reply: thinking, then JSON, tool calls or free text."""

import json
from collections.abc import Mapping

from pipeline.text.schema import Schema, rule_of
from pipeline.text.thinking import CLOSE, OPEN, Thinking
from pipeline.text.tools import ToolUse


def reply_grammar(
    json_schema: Schema | None,
    tools: ToolUse | None,
    arguments: Mapping[str, Schema],
    thinking: Thinking,
) -> str:
    """In llguidance's dialect of Lark. Needs a schema, tools or both.

    A tool that has no schema in ``arguments`` takes any object.
    """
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
        rules["value"] = json_schema.rule
    if tools is None:
        rules["answer"] = "value"
    else:
        rules |= _call_rules(tools, arguments)
        opener = _literal(tools.format.opener)
        if tools.required:
            rules["answer"] = f"{opener} calls"
        elif json_schema is not None:
            rules["answer"] = f"value | {opener} calls"
        else:
            rules |= _free_text_rules(tools, thinking)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _call_rules(tools: ToolUse, schemas: Mapping[str, Schema]) -> dict[str, str]:
    form = tools.format
    rules = {}
    for index, name in enumerate(tools.functions):
        # Cut as JSON is: the lexer never backs out of a longer literal into a JSON answer.
        head = ("{", '"name"', ": ", f'"{name}"', ", ", f'"{form.arguments_key}"', ": ")
        arguments = schemas[name].rule if name in schemas else rule_of({"type": "object"})
        rules[f"call_{index}"] = " ".join([*map(_literal, head), arguments, _literal("}")])
    rules["call"] = " | ".join(rules)
    more = f"({_literal(form.separator)} call)*" if tools.parallel and form.separator else ""
    rules["calls"] = f"{_literal(form.before)} call {more} {_literal(form.after + form.closer)}"
    return rules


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
