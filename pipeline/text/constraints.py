"""Decides which schemas a reply is held to, and names the tool and field of one that cannot be."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pipeline.errors import InvalidInput, PipelineError
from pipeline.reply import ToolCall
from pipeline.text.grammar import Grammar, GrammarCompiler, cause_of, refusal
from pipeline.text.grammar_trial import TOO_COMPLEX, problems_of
from pipeline.text.reply_grammar import listed_arguments, reply_grammar
from pipeline.text.schema import Schema, rule_of
from pipeline.text.schema_keywords import COMBINERS
from pipeline.text.sets import without_repeats
from pipeline.text.thinking import Markup, Thinking
from pipeline.text.tools import ToolUse

# A larger grammar is first tried in a child process: many properties overflow llguidance's stack.
_SMALL_CHARACTERS = 8000


@dataclass(frozen=True)
class Constraints:
    answer: Schema | None
    tools: ToolUse | None
    arguments: dict[str, Schema]  # by tool
    markup: Markup

    @classmethod
    def of(
        cls, json_schema: Mapping[str, Any] | None, tools: ToolUse | None, markup: Markup
    ) -> Constraints:
        """A tool's schema is enforced if the tool is strict.

        So is any other's that can be, if a call is required, the answer has a schema, or the
        format is always strict.
        """
        answer = None if json_schema is None else Schema.of(json_schema, "json_schema")
        arguments = {}
        if tools:
            for name, function in tools.functions.items():
                if function.get("strict"):
                    arguments[name] = _arguments_schema(function, tools)
                elif tools.required or answer or tools.format.always_strict:
                    with suppress(InvalidInput):
                        arguments[name] = _arguments_schema(function, tools)
        return cls(answer, tools, arguments, markup)

    def __bool__(self) -> bool:
        return bool(self.answer or self.arguments or (self.tools and self.tools.required))

    def compile(self, compiler: GrammarCompiler, thinking: Thinking) -> tuple[Grammar, Constraints]:
        """Also returns what the grammar enforces."""
        try:
            with suppress(InvalidInput):
                return self._compile(compiler, thinking), self
            enforceable = self._enforceable()
            return enforceable._compile(compiler, thinking), enforceable
        except OSError as error:
            raise PipelineError(f"Cannot start Python to check the schema in: {error}.") from error

    def finished_call(self, call: ToolCall) -> ToolCall:
        schema = self.arguments.get(call.name)
        if schema and schema.has_sets:
            return replace(call, arguments=without_repeats(call.arguments, schema))
        return call

    def _compile(self, compiler: GrammarCompiler, thinking: Thinking) -> Grammar:
        lark = reply_grammar(self.answer, self.tools, self.arguments, thinking, self.markup)
        schemas = [*filter(None, [self.answer]), *self.arguments.values()]
        name = schemas[0].name if len(schemas) == 1 else "the request's schemas together"
        if not _is_safe(lark, schemas) and (problem := problems_of(lark)[0]):
            raise refusal(name, problem)
        return compiler.compile(lark, name)

    def _enforceable(self) -> Constraints:
        """Without the schemas that llguidance refuses, unless one of them was demanded."""
        functions = self.tools.functions if self.tools else {}
        strict = {name: s for name, s in self.arguments.items() if functions[name].get("strict")}
        demanded = [*filter(None, [self.answer]), *strict.values()]
        # The child stops at a schema that is too complex, so the risky ones come last.
        by_risk = sorted(self.arguments.items(), key=lambda i: not _is_safe(i[1].rule, [i[1]]))
        loose = {name: schema for name, schema in by_risk if name not in strict}
        problems = problems_of(*(f"start: {each.rule}" for each in (*demanded, *loose.values())))
        for schema, problem in zip(demanded, problems, strict=False):
            if problem:
                raise refusal(schema.name + _place_of(problem, schema), problem)
        tried = zip(loose.items(), problems[len(demanded) :], strict=False)
        return replace(self, arguments=strict | dict(item for item, bad in tried if not bad))


def _arguments_schema(function: Mapping[str, Any], tools: ToolUse) -> Schema:
    """Like a signature, a plain list of properties admits no other arguments."""
    schema = {"type": "object", **function.get("parameters", {"properties": {}})}
    if "properties" in schema and COMBINERS.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)
    checked = Schema.of(schema, f"the parameters of {function['name']!r}")
    if tools.format.call.arguments:
        listed_arguments(checked)  # refuses what cannot be listed
    return checked


def _is_safe(lark: str, schemas: list[Schema]) -> bool:
    """Whether it may be compiled in this process without a trial in a child."""
    return len(lark) <= _SMALL_CHARACTERS and all(schema.is_plain for schema in schemas)


def _place_of(problem: str, schema: Schema) -> str:
    """The place of the first subschema that has the same problem by itself, for a message."""
    if problem == TOO_COMPLEX:
        return ""
    found = problems_of(*(f"start: {rule_of(part)}" for _, part in schema.fields))
    for (place, _), own in zip(schema.fields, found, strict=False):
        if own and cause_of(own) == cause_of(problem):
            return f" at {place[-200:]}"
    return ""
