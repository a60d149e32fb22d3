"""How model families write tool calls, and which way a chat template asks for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class ArgumentList:
    """Arguments that are written one by one: ``before`` KEY ``assign`` VALUE ``after``."""

    before: str
    assign: str
    after: str = ""
    separator: str = ""
    bare_text: bool = False  # a string has no quotes, and ends at ``after``


@dataclass(frozen=True)
class CallSyntax:
    """One call is ``before_name`` NAME ``after_name`` ARGUMENTS ``end``."""

    before_name: str
    after_name: str
    end: str = ""
    arguments: ArgumentList | None = None  # without it, they are a JSON object
    brackets: tuple[str, str] = ("{", "}")  # the call ends where its first one is closed
    quotes: tuple[tuple[str, str], ...] = (('"', '"'),)  # brackets between these do not count

    def written(self, name: str, arguments: Any) -> str:
        if (form := self.arguments) is None or not isinstance(arguments, dict):
            body = as_json(arguments)
        else:
            body = form.separator.join(
                f"{form.before}{key}{form.assign}"
                f"{value if form.bare_text and isinstance(value, str) else as_json(value)}"
                f"{form.after}"
                for key, value in arguments.items()
            )
        return self.before_name + name + self.after_name + body + self.end


JSON_CALL = CallSyntax('{"name": "', '", "arguments": ', "}")
_XML_CALL = CallSyntax(
    "<function=",
    ">\n",
    "</function>",
    ArgumentList("<parameter=", ">\n", "\n</parameter>\n", bare_text=True),
    brackets=("<function=", "</function>"),
    quotes=(("<parameter=", "</parameter>"),),
)
_PYTHON_CALL = CallSyntax(
    "",
    "(",
    ")",
    ArgumentList("", "=", separator=", "),
    brackets=("(", ")"),
    quotes=(('"', '"'), ("'", "'")),
)


@dataclass(frozen=True)
class ToolFormat:
    """Calls are ``opener`` ``before`` CALL (``separator`` CALL)... ``after`` ``closer``."""

    template_signs: tuple[str, ...]  # all are in the source of a template that uses this format
    opener: str = ""  # with none, a call can only be the start of the answer
    closer: str = ""
    before: str = ""
    after: str = ""
    separator: str | None = None  # None if a turn holds only one call
    call: CallSyntax = JSON_CALL
    trigger: str | None = None  # the end of the opener, if the model may vary the rest

    # For a template that does not show ``tools`` itself, one of these:
    instructions: str | None = None  # for the system message; has TOOLS_SLOT
    system_field: str | None = None  # of the system message, which the template reads as JSON
    any_role: bool = False  # the template writes out whatever role it gets, and so shows results
    short_ids: bool = False  # nine letters and digits
    always_strict: bool = False  # every call is constrained to its schema

    @property
    def is_shown_by_template(self) -> bool:
        return not (self.instructions or self.system_field)


TOOLS_SLOT = "{tools}"

_HERMES = ToolFormat(
    template_signs=("<tool_call>", '"arguments":'),
    opener="<tool_call>",
    closer="</tool_call>",
    before="\n",
    after="\n",
    separator="\n</tool_call>\n<tool_call>\n",
)
_QWEN_XML = replace(
    _HERMES, template_signs=("<tool_call>", "<function=", "<parameter="), call=_XML_CALL
)
_LLAMA3 = ToolFormat(
    template_signs=("<|start_header_id|>", '"parameters":'),
    call=replace(JSON_CALL, after_name='", "parameters": '),
)
_MISTRAL = ToolFormat(
    template_signs=("[TOOL_CALLS]", '"id":'),
    opener="[TOOL_CALLS]",
    closer="]",
    before=" [",
    separator=", ",
    short_ids=True,
)
_GRANITE = ToolFormat(
    template_signs=("<|start_of_role|>", "<|tool_call|>"),
    opener="<|tool_call|>",
    closer="]",
    before="[",
    separator=", ",
    any_role=True,
)
_PHI4_MINI = ToolFormat(
    template_signs=("<|tool|>", "<|/tool|>"),
    opener="<|tool_call|>",
    closer="<|/tool_call|>",
    before="[",
    after="]",
    separator=", ",
    system_field="tools",
    any_role=True,
)
_LFM2 = ToolFormat(
    template_signs=("<|im_start|>", "List of tools:"),
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
    before="[",
    after="]",
    separator=", ",
    call=_PYTHON_CALL,
    any_role=True,
)
GPT_OSS = ToolFormat(
    template_signs=("<|channel|>", "<|message|>", "<|call|>"),
    opener="<|channel|>commentary to=functions.",
    trigger=" to=functions.",
    call=CallSyntax("", " <|constrain|>json<|message|>"),
)
_SMOLLM2 = ToolFormat(
    template_signs=("named SmolLM, trained by Hugging Face<|im_end|>",),
    opener="<tool_call>",
    closer="</tool_call>",
    before="[",
    after="]",
    separator=", ",
    # The wording that SmolLM2-1.7B-Instruct was trained on, from its model card (Apache-2.0).
    instructions=(
        "You are an expert in composing functions. You are given a question and a set of possible "
        "functions. \nBased on the question, you will need to make one or more function/tool "
        "calls to achieve the purpose. \nIf none of the functions can be used, point it out and "
        "refuse to answer. \nIf the given question lacks the parameters required by the function, "
        "also point it out.\n\n"
        f"You have access to the following tools:\n<tools>{TOOLS_SLOT}</tools>\n\n"
        "The output MUST strictly adhere to the following format, and NO other text MUST be "
        "included.\nThe example format is as follows. Please make sure the parameter type is "
        "correct. If no function call is needed, please make the tool calls an empty list '[]'.\n"
        '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", '
        '"argument2": "value2"}},\n... (more tool calls as required)\n]</tool_call>'
    ),
)
# For a model that was not trained on any of those. It cannot be trusted to get a call right.
GENERIC = replace(
    _HERMES,
    template_signs=(),
    always_strict=True,
    instructions=(
        f"You can call these tools:\n{TOOLS_SLOT}\n\n"
        "To call one, write this and then wait for its result:\n"
        '<tool_call>\n{"name": "TOOL NAME", "arguments": {"ARGUMENT NAME": VALUE}}\n</tool_call>\n'
        "If you need no tool, answer in plain text."
    ),
)

_NATIVE = (_QWEN_XML, _HERMES, _LLAMA3, _MISTRAL, _GRANITE, _PHI4_MINI, _LFM2, GPT_OSS, _SMOLLM2)


def formats_in(template_source: str) -> Iterator[ToolFormat]:
    """The native formats whose ``template_signs`` are all in the template."""
    source = template_source.replace('\\"', '"')
    return (form for form in _NATIVE if all(sign in source for sign in form.template_signs))


def format_for(template_source: str, shows_tools: bool) -> ToolFormat:
    """``shows_tools`` is whether the template puts the tools into the prompt by itself."""
    fitting = (f for f in formats_in(template_source) if f.is_shown_by_template == shows_tools)
    return next(fitting, GENERIC)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
