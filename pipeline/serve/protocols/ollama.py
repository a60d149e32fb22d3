"""Ollama's API for chats and prompts, and its descriptions of models."""

import hashlib
import json
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from pipeline import Piece, Reply, StaticLLMPipeline, ToolCall, ToolCallDelta
from pipeline.serve.failures import Failure
from pipeline.serve.models import Card
from pipeline.serve.protocols.bodies import (
    MAX_MESSAGES,
    Body,
    Effort,
    Object,
    Objects,
    Sampling,
    expecting,
    only,
    token_limit,
)
from pipeline.serve.protocols.common import (
    Arguments,
    Generation,
    Protocol,
    compact,
    scored,
    thinking_switches,
)

# The release of Ollama whose API this follows. Clients compare it with their minimum version.
API_VERSION = "0.12.11"
_NEVER = "9999-01-01T00:00:00Z"

Nothing = Annotated[list[Any], only([])]


class ModelOptions(Sampling):
    model_config = ConfigDict(extra="ignore")  # as in Ollama. Most are for its own way of loading.

    num_predict: Annotated[int, Field(lt=2**63)] | None = None
    mirostat: Annotated[int, only(0)] = 0
    typical_p: Annotated[float, only(1)] = 1
    tfs_z: Annotated[float, only(1)] = 1


class ShowRequest(Body):
    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    name: str | None = None  # the older spelling


class OllamaRequest(Body):
    model: str | None = None
    stream: bool = True
    format: Annotated[Literal["", "json"] | Object, expecting("'json' or a schema")] = ""
    options: ModelOptions = ModelOptions()
    think: Annotated[bool | Effort | None, expecting("true, false or a level")] = None
    logprobs: bool = False
    top_logprobs: int = 0
    keep_alive: Any = None
    truncate: bool | None = None  # a prompt that is too long is refused
    shift: bool | None = None


class OllamaMessage(Body):
    model_config = ConfigDict(extra="ignore")

    role: str
    content: str = ""
    thinking: str | None = None
    tool_calls: Objects = []
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: Nothing = []

    def for_library(self) -> Object:
        return {
            "role": self.role.lower(),
            "content": self.content,
            "reasoning_content": self.thinking or None,
            "tool_calls": list(map(_without_index, self.tool_calls)),
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }


class OllamaChatRequest(OllamaRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}]}]}
    )

    messages: Annotated[list[OllamaMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    tools: Objects = []


class OllamaGenerateRequest(OllamaRequest):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: Annotated[str, only("")] = ""
    template: Annotated[str, only("")] = ""
    context: Nothing = []
    images: Nothing = []


class Ollama(Protocol):
    """A request without a prompt has no choice, and only loads the model."""

    media_type = "application/x-ndjson"

    def __init__(self, request: OllamaRequest, own: Arguments) -> None:
        options = request.options
        schema = {"type": "object"} if request.format == "json" else request.format or None
        arguments = options.options() | {
            "max_new_tokens": token_limit(options.num_predict or None),
            "seed": None if options.seed == -1 else options.seed,
            "json_schema": schema,
            "logprobs": request.top_logprobs if request.logprobs else None,
            "template_args": thinking_switches(request.think),
        }
        choices = [arguments | own] if own["prompt"] else []
        self.generation = Generation(request.model, choices, request.stream and bool(choices))
        self.unloads = not choices and request.keep_alive in (0, "0", "0s", "0m")
        self._arrived = self._loaded = time.perf_counter_ns()

    def choices_for(self, llm: StaticLLMPipeline) -> list[Arguments]:
        self._loaded = time.perf_counter_ns()
        return self.generation.choices

    def whole(self, replies: Sequence[Reply]) -> Object:
        if replies:
            return self._chunk(replies[0]) | self._ending(replies[0])
        return self._chunk(Piece()) | {
            "done": True,
            "done_reason": "unload" if self.unloads else "load",
        }

    def chunks(self, index: int, update: Piece | Reply) -> list[Object]:
        if isinstance(update, Reply):
            return [self._chunk(Piece()) | self._ending(update)]
        return [self._chunk(update)]

    def failing(self, failure: Failure) -> Object:
        return {"error": failure.detail}

    def framed(self, objects: Iterable[Object]) -> bytes:
        return "".join(f"{compact(each)}\n" for each in objects).encode()

    def keep_alive(self) -> bytes:
        return self.framed([self._chunk(Piece())])

    @abstractmethod
    def _content(self, more: Piece | Reply) -> Object: ...

    def _chunk(self, more: Piece | Reply) -> Object:
        head = {"model": self.model_name, "created_at": _timestamp(time.time()), "done": False}
        return head | self._content(more) | _present(logprobs=scored(more.logprobs))

    def _ending(self, reply: Reply) -> Object:
        count, speed = len(reply.token_ids), reply.tokens_per_second
        return {
            "done": True,
            "done_reason": reply.finish_reason,
            "total_duration": time.perf_counter_ns() - self._arrived,
            "load_duration": self._loaded - self._arrived,
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": int(1e9 * reply.first_token_seconds),
            "eval_count": count,
            "eval_duration": int(1e9 * count / speed) if speed else 1,  # clients divide by it
            **reply.cited,
        }


class OllamaChat(Ollama):
    def __init__(self, request: OllamaChatRequest) -> None:
        messages = [message.for_library() for message in request.messages]
        match messages:
            case [*_, {"role": "assistant", "content": begun, "tool_calls": []}]:
                continues = bool(begun) and not request.format
            case _:
                continues = False
        own = {"prompt": messages, "tools": request.tools, "continue_final_message": continues}
        super().__init__(request, own)
        self._calls = 0

    def _content(self, more: Piece | Reply) -> Object:
        made: Sequence[ToolCall | ToolCallDelta] = more.tool_calls
        calls = [
            {
                "id": c.id,
                "function": {"index": at, "name": c.name, "arguments": json.loads(c.arguments)},
            }
            for at, c in enumerate(made, self._calls)
        ]
        self._calls += len(calls)
        message = {"role": "assistant", "content": more.text}
        return {"message": message | _present(thinking=more.reasoning, tool_calls=calls)}


class OllamaGenerate(Ollama):
    def __init__(self, request: OllamaGenerateRequest) -> None:
        super().__init__(request, {"prompt": request.prompt})
        self._request = request

    def choices_for(self, llm: StaticLLMPipeline) -> list[Arguments]:
        request = self._request
        texts = _present(system="" if request.raw else request.system, user=request.prompt)
        own: Arguments = {"prompt": "\n\n".join(texts.values()), "template_args": None}
        if llm.has_chat_template and not request.raw:
            own = {"prompt": [{"role": role, "content": text} for role, text in texts.items()]}
        return [choice | own for choice in super().choices_for(llm)]

    def _content(self, more: Piece | Reply) -> Object:
        return {"response": more.text} | _present(thinking=more.reasoning)


def listed(card: Card) -> Object:
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": _timestamp(card.modified),
        "size": card.size,
        "digest": hashlib.sha256(card.name.encode()).hexdigest(),  # clients use it as a key
        "details": _details(card),
    }


def running(card: Card) -> Object:
    return listed(card) | {"expires_at": _NEVER, "size_vram": 0, "context_length": card.max_context}


def shown(card: Card) -> Object:
    length = {f"{card.family}.context_length": card.max_context}
    return {
        "modelfile": "",
        "parameters": "",
        "template": "",
        "modified_at": _timestamp(card.modified),
        "details": _details(card),
        "model_info": {"general.architecture": card.family} | _present(**length),
        "capabilities": ["completion", *["tools"] * card.chats, *["thinking"] * card.thinks],
    }


def _details(card: Card) -> Object:
    return {
        "parent_model": "",
        "format": "openvino",
        "family": card.family,
        "families": [card.family],
        "parameter_size": "",
        "quantization_level": "",
    }


def _without_index(call: Object) -> Object:
    match call:
        case {"function": dict(function)}:
            return call | {"function": {k: v for k, v in function.items() if k != "index"}}
    return call


def _present(**fields: Any) -> Object:
    return {name: value for name, value in fields.items() if value}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
