"""The one kind of request that the server runs, and what a protocol adds to it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline import Candidate, Piece, Reply, StaticLLMPipeline, TokenLogprobs
from pipeline.serve.failures import Failure
from pipeline.serve.protocols.bodies import Effort, Object

Arguments = dict[str, Any]  # of ``StaticLLMPipeline.astream``

# Templates know only low, medium and high, so any other level becomes the nearest of those.
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# It escapes all but ASCII, as some clients take characters such as U+2028 for line breaks.
compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Generation:
    model: str | None
    choices: list[Arguments]
    streaming: bool


class Protocol(ABC):
    """Answers one request. Unless it says otherwise, it streams server-sent events."""

    media_type = "text/event-stream; charset=utf-8"
    generation: Generation
    model_name = ""  # set once the model that answers is known

    def choices_for(self, llm: StaticLLMPipeline) -> list[Arguments]:
        """The arguments of each choice. It is called in a thread, once the model is loaded."""
        return self.generation.choices

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Object: ...

    def opening(self) -> list[Object]:
        return []

    @abstractmethod
    def chunks(self, index: int, update: Piece | Reply) -> list[Object]:
        """A choice's last update is its reply."""

    def closing(self, replies: Sequence[Reply]) -> bytes:
        return b""

    def failing(self, failure: Failure) -> Object:
        return failure.body()

    def framed(self, objects: Iterable[Object]) -> bytes:
        return "".join(f"data: {compact(each)}\n\n" for each in objects).encode()

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


def thinking_switches(effort: Effort | bool | None) -> Object:
    """As variables for the chat template, which takes those that it knows."""
    if effort is None:
        return {}
    if effort is True:
        return {"enable_thinking": True}
    level = effort or "none"
    return {"enable_thinking": level != "none", "reasoning_effort": _LEVELS.get(level, level)}


def allowed_tools(tools: list[Object], allowed: list[Any]) -> list[Object]:
    names = set(map(_name, allowed))
    if not names <= set(map(_name, tools)) - {None}:
        raise invalid("tool_choice", "allows a function that is not among the tools")
    return [tool for tool in tools if _name(tool) in names]


def scored(entries: Sequence[TokenLogprobs]) -> list[Object]:
    def described(token: Candidate) -> Object:
        return {
            "token": spelling(token),
            "logprob": token.logprob,
            "bytes": list(token.token_bytes),
        }

    return [described(e.chosen) | {"top_logprobs": list(map(described, e.top))} for e in entries]


def spelling(token: Candidate) -> str:
    return token.token_bytes.decode(errors="backslashreplace")


def invalid(param: str, problem: str) -> Failure:
    return Failure(400, f"{param} {problem}.", "invalid_value", param)


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
