"""Check chat messages, and put them in the form that chat templates expect."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pipeline.errors import InvalidInput
from pipeline.reply import Message
from pipeline.text.literals import well_formed
from pipeline.text.tokenizer import check_length

MAX_DEPTH = 100
# A message's key for the calls that were written into its text. No marker within them is a token.
QUOTED = "quoted parts"
_COMMON_ROLES = ("system", "user", "assistant", "tool")


def normalise(messages: object, template_source: str) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInput("A chat needs a list of at least one message.")
    return [
        _message(message, template_source, f"messages[{index}]")
        for index, message in enumerate(messages)
    ]


def checked_copy(value: Any) -> Any:
    """A copy of JSON-like data with well-formed text, unless it is too large."""
    size = 0

    def check(text: str) -> str:
        nonlocal size
        size += len(text) + 1
        check_length(size)
        return well_formed(text)

    return map_strings(value, check)


def map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data in which every string has been changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if depth > MAX_DEPTH:
        raise InvalidInput(
            f"Messages and template_args may be nested at most {MAX_DEPTH} levels deep."
        )
    if isinstance(value, Mapping):
        return {
            map_strings(key, change, depth + 1): map_strings(item, change, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(item, change, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise InvalidInput(
        f"Messages and template_args hold JSON data only, not a {type(value).__name__}."
    )


def _message(message: object, template_source: str, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidInput(f'{where} must look like {{"role": "user", "content": "Hello"}}.')
    # Templates ask whether a key is there, and clients send null for one that is not.
    fields = {key: value for key, value in message.items() if value is not None}
    may_be_silent = fields.get("role") in ("assistant", "function")
    fields["role"] = _role(fields.get("role"), template_source, where)
    calls, older_call = fields.pop("tool_calls", ()), fields.pop("function_call", None)
    if calls and not isinstance(calls, list | tuple):
        raise InvalidInput(f"{where}.tool_calls must be a list.")
    if calls := [*(calls or ()), *filter(None, [older_call])]:
        fields["tool_calls"] = [_tool_call(call, where) for call in calls]
    for name in ("reasoning_content", "refusal"):
        if not isinstance(fields.get(name, ""), str):
            raise InvalidInput(f"{where}.{name} must be text.")
    content = _content(fields.get("content", "" if may_be_silent else None), where)
    fields["content"] = "\n".join(filter(None, (content, fields.pop("refusal", ""))))
    # gpt-oss has its own name for it, and takes either thinking or text before a call.
    if "message.thinking" in template_source and not (calls and fields["content"]):
        fields.setdefault("thinking", fields.get("reasoning_content", ""))
    return fields


def _role(role: object, template_source: str, where: str) -> str:
    """Many templates skip a message whose role they do not know, so that is refused here."""
    if role == "function":  # the older name
        return "tool"
    if isinstance(role, str) and role.isidentifier():
        if role in _COMMON_ROLES or any(f"{q}{role}{q}" in template_source for q in "'\""):
            return role
        if role == "developer":
            return "system"
    raise InvalidInput(f"{where}.role must be one of {', '.join(_COMMON_ROLES)}, not {role!r:.40}.")


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidInput(f"{where}.content must be text, or a list of text parts.")
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise InvalidInput(
                    f"{where}.content has a part that is not text. Images, audio and files are not "
                    "read, even by a model that was trained on them. Give only parts "
                    'like {"type": "text", "text": "Hello"}.'
                )
    return "\n".join(texts)


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            arguments = _arguments(function.get("arguments"), where)
            return {**call, "type": "function", "function": {**function, "arguments": arguments}}
        case {"custom": {"name": str(name), "input": str(text)}}:
            function = {"name": name, "arguments": {"input": text}}
            return _tool_call({"id": call.get("id"), "function": function}, where)
        case {"name": str()}:
            return _tool_call({"function": call}, where)
    raise InvalidInput(
        f'Each of {where}.tool_calls must hold {{"function": {{"name": ..., "arguments": ...}}}}.'
    )


def _arguments(arguments: object, where: str) -> dict[str, Any] | str:
    """Templates write arguments as JSON themselves, and would quote a string a second time."""
    if isinstance(arguments, Mapping):
        return dict(arguments)
    if arguments in (None, "", "null"):
        return {}
    if not isinstance(arguments, str):
        raise InvalidInput(f"The arguments in {where}.tool_calls must be a JSON object.")
    check_length(len(arguments))
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments  # a call that the token limit cut short is still part of the history
