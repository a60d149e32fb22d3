"""Writes the grammar of a whole reply: thinking, then JSON, tool calls or free text."""

import json
import re
from collections.abc import Mapping

from pipeline.errors import InvalidInput
from pipeline.text.schema import Node, Schema, branches_of, is_text, rule_of
from pipeline.text.schema_keywords import listed_values
from pipeline.text.thinking import Markup, Thinking
from pipeline.text.tool_formats import ArgumentList
from pipeline.text.tools import ToolUse

Rules = dict[str, str]

_KEY = r"[^\s<>=,()\[\]{}\x22\x27]+"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_JSON_TOKEN = re.compile(r'\{|"name"|[:,] |"[^"]*"')


def reply_grammar(
    json_schema: Schema | None,
    tools: ToolUse | None,
    arguments: Mapping[str, Schema],
    thinking: Thinking,
    markup: Markup,
) -> str:
    """In llguidance's dialect of Lark. Needs a schema, tools or both.

    A tool that has no schema in ``arguments`` takes any.
    """
    thought = {
        Thinking.POSSIBLE: f"({_literal(markup.open)} thought {markup.gap})?",
        Thinking.OPEN: f"thought {markup.gap}",
        Thinking.OVER: "",
    }[thinking]
    rules = {
        "start": f"{thought} answer",
        "thought[lazy]": f"TEXT {_literal(markup.close)}",
        "TEXT": "/(?s:.*)/",
    }
    if json_schema is not None:
        opening = "" if thinking is Thinking.OVER else _literal(markup.answer)
        rules["value"] = f"{opening} {json_schema.rule}"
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
            rules |= _free_text_rules(tools, thinking, markup)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def listed_arguments(schema: Schema) -> list[tuple[str, Node, bool]] | None:
    """Each one's name and schema, and whether it is required. None if any will do."""
    whole, *others = branches_of(schema.root, schema.root) or [{"anyOf": []}]
    rest = whole.get("additionalProperties", True)
    required = whole.get("required", [])
    properties = whole.get("properties", {})
    properties = properties | {key: rest for key in required if key not in properties}
    if others or whole.keys() - _PLAIN_OBJECT or not all(re.fullmatch(_KEY, k) for k in properties):
        raise InvalidInput(
            f"This model writes arguments one by one, so {schema.name} must be a plain list of "
            "properties, with no spaces or brackets in their names."
        )
    if not properties and rest is True:
        return None
    possible = (key for key, node in properties.items() if node is not False or key in required)
    return [(key, properties[key], key in required) for key in possible]


def _call_rules(tools: ToolUse, schemas: Mapping[str, Schema]) -> Rules:
    form, syntax = tools.format, tools.format.call
    calls, rules = [], Rules()
    for index, name in enumerate(tools.functions):
        head = [syntax.before_name + name + syntax.after_name]
        # The lexer does not backtrack, so one long literal would rule out a JSON answer that
        # begins like a call.
        if head[0].startswith("{"):
            head = _JSON_TOKEN.findall(head[0])
        rule, schema = f"arguments_{index}", schemas.get(name)
        if syntax.arguments:
            rules |= _list_rules(rule, syntax.arguments, schema)
        else:
            rules[rule] = schema.rule if schema else rule_of({"type": "object"})
        calls.append(" ".join([*map(_literal, head), rule, _literal(syntax.end)]))
    rules["call"] = " | ".join(calls)
    more = f"({_literal(form.separator)} call)*" if tools.parallel and form.separator else ""
    rules["calls"] = f"{_literal(form.before)} call {more} {_literal(form.after + form.closer)}"
    return rules


def _list_rules(rule: str, form: ArgumentList, schema: Schema | None) -> Rules:
    separator, after = _literal(form.separator), _literal(form.after)
    rules = {}
    if form.bare_text:
        end = _literal(form.after.strip())
        rules["BARE"] = f"TEXT & ~(TEXT {end} TEXT)"
        rules["bare[lazy]"] = f"BARE {after}"
    if schema is None or (listed := listed_arguments(schema)) is None:
        value = "bare" if form.bare_text else f"{rule_of({})} {after}"
        rules["argument"] = f"{_literal(form.before)} /{_KEY}/ {_literal(form.assign)} {value}"
        return rules | {rule: f"(argument ({separator} argument)*)?"}
    # From each argument on, there is one rule for when it would be the first, and one for when not.
    first = later = '""'
    for index, (key, node, is_required) in reversed(list(enumerate(listed))):
        own = f"{rule}_{index}"
        values = _bare_values(own, node, schema, after, rules) if form.bare_text else None
        value = values or f"{rule_of(schema.part(node))} {after}"
        rules[own] = f"{_literal(form.before + key + form.assign)} {value}"
        rules[f"{own}_first"] = f"{own} {later}" + ("" if is_required else f" | {first}")
        rules[f"{own}_later"] = f"({separator} {own}){'' if is_required else '?'} {later}"
        first, later = f"{own}_first", f"{own}_later"
    return rules | {rule: first}


def _bare_values(rule: str, node: Node, schema: Schema, after: str, rules: Rules) -> str | None:
    """Adds to ``rules``. None if the value has to be JSON."""
    branches = branches_of(node, schema.root)
    texts = [branch for branch in branches if branch != {"type": "null"}]
    if not texts or not all(map(is_text, texts)):
        return None
    choices = ['"null"'] if texts != branches else []
    for branch in texts:
        length = f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/"
        words = listed_values(branch)
        listed = (
            f"({' | '.join(json.dumps(w, ensure_ascii=False) for w in words)})" if words else ""
        )
        choices.append(f"({' & '.join(filter(None, ['BARE', length, listed]))})")
    rules[f"{rule}_text[lazy]"] = f"({' | '.join(choices)}) {after}"
    return f"{rule}_text"


def _free_text_rules(tools: ToolUse, thinking: Thinking, markup: Markup) -> Rules:
    """Any text until it opens a call. An opener within the thinking does not count."""
    if not tools.format.opener:
        return {"start": "PROSE | calls", "PROSE": r"/\s*([^{\s](?s:.*))?/"}
    opening = f"TEXT {_literal(tools.format.trigger or tools.format.opener)}"
    if thinking is not Thinking.OVER:
        begun = rf"/\s*/ {_literal(markup.open)} " if thinking is Thinking.POSSIBLE else ""
        opening = f"({opening}) & ~({begun}~(TEXT {_literal(markup.close)} TEXT))"
    return {"start": "TEXT | opening calls", "opening[lazy]": opening}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
