"""How model families write tool calls, and which way a chat template asks for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """A call is ``{"name": ..., <arguments_key>: {...}}``, between ``before`` and ``after``."""

    template_signs: tuple[str, ...]  # all are in the source of a template that uses this format
    opener: str = ""  # with none, a call can only be the start of the answer
    closer: str = ""
    before: str = ""
    after: str = ""
    separator: str | None = None  # between calls; None if a turn holds only one
    arguments_key: str = "arguments"
    instructions: str | None = None  # for templates that ignore tools; has TOOLS_SLOT


TOOLS_SLOT = "{tools}"

HERMES = ToolFormat(
    template_signs=("<tool_call>", '"arguments":'),
    opener="<tool_call>",
    closer="</tool_call>",
    before="\n",
    after="\n",
    separator="\n</tool_call>\n<tool_call>\n",
)

LLAMA3 = ToolFormat(
    template_signs=("<|start_header_id|>", '"parameters":'),
    arguments_key="parameters",
)

SMOLLM2 = ToolFormat(
    template_signs=("<|im_start|>",),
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

FORMATS = (HERMES, LLAMA3, SMOLLM2)


def format_for(template_source: str, shows_tools: bool) -> ToolFormat | None:
    """``shows_tools`` is whether the template puts the tools into the prompt by itself."""
    source = template_source.replace('\\"', '"')
    for candidate in FORMATS:
        if shows_tools == (candidate.instructions is None) and all(
            sign in source for sign in candidate.template_signs
        ):
            return candidate
    return None
