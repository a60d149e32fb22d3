"""The keywords of ``generate``, checked once."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from types import GenericAlias
from typing import Any, Self, TypedDict

from pipeline.errors import InvalidInput
from pipeline.text.tools import Tool, checked_tools

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20

_INT64 = 2**63 - 1
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 0, _INT64),
    "temperature": (float, 0, 100),
    "top_k": (int, 0, _INT64),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -_INT64 - 1, 2**64 - 1),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class Keywords(TypedDict, total=False):
    """The options as a caller may give them. ``Options`` has their checked form."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: Sequence[str]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    tools: Sequence[Tool | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    json_schema: Mapping[str, Any] | type | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate one reply. ``None`` leaves an option unset."""

    max_new_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts the prompt and the reply
    presence_penalty: float = 0  # this and the next count the reply alone
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    tools: list[Tool] | None = None
    tool_choice: str | Mapping[str, str] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def __new__(cls, **options: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise InvalidInput(f"There is no option {name!r}. Use: {', '.join(known)}.")
        return super().__new__(cls)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        return cls(**keywords)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            checked = field.default if value is None else _checked(field.name, value)
            object.__setattr__(self, field.name, checked)
        if self.tool_choice not in ("auto", "none") and not self.tools:
            raise InvalidInput("tool_choice asks for a call, but there are no tools. Pass tools.")
        is_held = self.json_schema is not None or self.tool_choice not in ("auto", "none")
        if self.continue_final_message and is_held:
            raise InvalidInput(
                "A schema or a required call cannot begin within a message. Leave out "
                "continue_final_message."
            )
        if self.stop and self.json_schema is not None:
            raise InvalidInput("stop could cut the JSON short. Use either stop or json_schema.")

    def with_defaults(self, generation_config: Mapping[str, Any]) -> Options:
        """These options, with unset ones from the model's file and a definite temperature."""
        samples = generation_config.get("do_sample") or any(
            getattr(self, name) is not None for name in _SAMPLING
        )
        defaults: dict[str, Any] = {
            name: generation_config.get(name)
            for name in (*(_SAMPLING if samples else ()), "repetition_penalty")
            if getattr(self, name) is None
        }
        if self.temperature is None and defaults.get("temperature") is None:
            defaults["temperature"] = 1.0 if samples else 0.0
        try:
            return replace(self, **defaults)
        except InvalidInput as error:
            raise InvalidInput(
                f"In the model's generation_config.json, {error} Set that option yourself."
            ) from None


def _checked(name: str, value: Any) -> Any:
    if name in _RANGES:
        return _number(name, value, *_RANGES[name])
    match name, value:
        case "ignore_eos" | "parallel_tool_calls" | "continue_final_message", _:
            if not isinstance(value, bool):
                raise _refusal(name, "True or False", value)
            return value
        case "json_schema", type() | GenericAlias():
            from pipeline.text.python_types import schema_of  # pydantic is slow to import

            return schema_of(value)
        case "stop", _:
            return _stop_strings(value)
        case "tools", _:
            return checked_tools(value) or None
        case "tool_choice", "auto" | "none" | "required":
            return value
        case "tool_choice", {"name": str(tool)} | {"function": {"name": str(tool)}}:
            return {"name": tool}
        case "tool_choice", _:
            raise _refusal(name, '"auto", "none", "required" or {"name": ...}', value)
        case "logit_bias", Mapping():
            return {
                _number("An id in logit_bias", token, int, 0, _INT64): _number(
                    "A value in logit_bias", bias, float, -100, 100
                )
                for token, bias in value.items()
            }
        case _, Mapping():
            return dict(value)
    raise _refusal(name, "a dict", value)


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    accepted, noun = (Integral, "a whole number") if kind is int else (Real, "a number")
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, accepted) or not low <= number <= high:
        raise _refusal(
            name, f"{noun} from {low} to {'2**63 - 1' if high == _INT64 else high}", value
        )
    return kind(value)


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOP_STRINGS:
        raise _refusal("stop", f"a string or a list of at most {MAX_STOP_STRINGS} strings", value)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise _refusal("Each stop string", f"1 to {MAX_STOP_LENGTH} characters", string)
    return tuple(strings)


def _refusal(name: str, wanted: str, value: Any) -> InvalidInput:
    return InvalidInput(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
