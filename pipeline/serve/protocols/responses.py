"""OpenAI's Responses API."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from pipeline import Piece, Reply
from pipeline.serve.failures import Failure
from pipeline.serve.protocols.bodies import (
    MAX_MESSAGES,
    Body,
    Effort,
    JsonSchema,
    Object,
    Objects,
    OpenAIRequest,
    Strings,
    TokenLimit,
    ToolChoice,
    Verbosity,
    expecting,
    only,
    token_limit,
)
from pipeline.serve.protocols.common import (
    Generation,
    Protocol,
    allowed_tools,
    compact,
    invalid,
    scored,
    thinking_switches,
)
from pipeline.serve.protocols.response_items import KEY_LENGTH, ResponseStore, as_messages

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_REPEATED = {  # the request's fields that a response repeats
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "temperature", "tool_choice", "tools", "top_p", "truncation"),
}


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextSettings(Body):
    format: TextFormat = TextFormat()
    verbosity: Verbosity | None = None


class Reasoning(Body):
    model_config = ConfigDict(extra="ignore")  # no summary is written: the text itself is given

    effort: Effort | None = None


class ResponsesRequest(OpenAIRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 16}]}
    )

    input: Annotated[
        str | Annotated[Objects, Field(max_length=MAX_MESSAGES)],
        expecting(f"a text, or a list of up to {MAX_MESSAGES} items"),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenLimit | None = None
    text: TextSettings = TextSettings()
    reasoning: Reasoning = Reasoning()
    tools: Objects = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: Strings = []
    top_logprobs: int = 0
    chat_template_kwargs: Object = {}
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused
    max_tool_calls: Any = None  # counts only the tools that OpenAI runs itself
    background: Annotated[bool, only(False)] = False
    context_management: Annotated[Objects, only([])] = []


class Responses(Protocol):
    """A whole response is put together by the same steps as a streamed one."""

    def __init__(self, request: ResponsesRequest, store: ResponseStore) -> None:
        self._request, self._store = request, store
        previous, given = request.previous_response_id, request.input
        self._earlier = store.get(previous, "previous_response_id") if previous else None
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self._given = list(map(store.resolved, items))
        messages = as_messages([*(self._earlier.items if self._earlier else ()), *self._given])
        if request.instructions:
            messages.insert(0, {"role": "system", "content": request.instructions})
        if not messages:
            raise invalid("input", "is empty")
        self.generation = Generation(
            request.model, [{"prompt": messages} | _options(request)], request.stream
        )
        self._key, self._created = secrets.token_hex(KEY_LENGTH // 2), int(time.time())
        self._numbers = count()
        self._output: list[Object] = []  # the finished items
        self._open: Object | None = None  # the message or reasoning item that is being written
        self._texts: list[str] = []  # of the open item
        self._logprobs: list[Object] = []  # of the open item
        self._unsent: list[Object] = []  # log-probabilities, which go with the next text

    def whole(self, replies: Sequence[Reply]) -> Object:
        (reply,) = replies
        list(self._added(reply))
        return list(self._ended(reply))[-1]["response"]

    def opening(self) -> list[Object]:
        return [
            self._event(name, response=self._response("in_progress"))
            for name in ("created", "in_progress")
        ]

    def chunks(self, index: int, update: Piece | Reply) -> list[Object]:
        return list(self._ended(update) if isinstance(update, Reply) else self._added(update))

    def failing(self, failure: Failure) -> Object:
        code = "server_error" if failure.status_code >= 500 else "invalid_prompt"
        error = {"code": code, "message": failure.detail}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def framed(self, objects: Iterable[Object]) -> bytes:
        return "".join(f"event: {e['type']}\ndata: {compact(e)}\n\n" for e in objects).encode()

    def _added(self, more: Piece | Reply) -> Iterator[Object]:
        self._unsent += scored(more.logprobs)
        if more.reasoning:
            yield from self._text("reasoning", more.reasoning)
        if more.text:
            yield from self._text("message", more.text)
        for call in more.tool_calls:
            yield from self._close("completed")
            item = self._item("function_call", "fc") | {"call_id": call.id, "name": call.name}
            place, name = self._place(item), "function_call_arguments"
            yield self._event(
                "output_item.added", output_index=len(self._output), item=item | {"arguments": ""}
            )
            yield self._event(f"{name}.delta", **place, delta=call.arguments)
            yield self._event(f"{name}.done", **place, name=call.name, arguments=call.arguments)
            yield self._finished(item | {"arguments": call.arguments, "status": "completed"})

    def _text(self, kind: str, text: str) -> Iterator[Object]:
        if not self._open or self._open["type"] != kind:
            yield from self._close("completed")
            is_message = kind == "message"
            own: Object = {"role": "assistant"} if is_message else {"summary": []}
            self._open = self._item(kind, "msg" if is_message else "rs") | own | {"content": []}
            yield self._event("output_item.added", output_index=len(self._output), item=self._open)
            yield self._part_event("content_part.added", part=self._part())
        self._texts.append(text)
        if kind == "message":
            logprobs, self._unsent = self._unsent, []
            self._logprobs += logprobs
            yield self._part_event("output_text.delta", delta=text, logprobs=logprobs)
        else:
            yield self._part_event("reasoning_text.delta", delta=text)

    def _close(self, status: str) -> Iterator[Object]:
        if self._open:
            part = self._part()
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._part_event(f"{part['type']}.done", **done)
            yield self._part_event("content_part.done", part=part)
            yield self._finished(self._open | {"content": [part], "status": status})
            self._open, self._texts, self._logprobs = None, [], []

    def _ended(self, reply: Reply) -> Iterator[Object]:
        is_cut = reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        has_text = self._open and self._open["type"] == "message"
        if (has_text and self._unsent) or not (self._output or self._open):
            yield from self._text("message", "")
        yield from self._close(status)
        response = self._response(status) | {
            **reply.cited,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": reply.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(reply.token_ids),
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + len(reply.token_ids),
            },
        }
        if self._request.store:
            self._store.keep(response, self._earlier, self._given)
        yield self._event(status, response=response)

    def _response(self, status: str) -> Object:
        return {name: getattr(self._request, name) for name in _REPEATED} | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "usage": None,
        }

    def _item(self, kind: str, prefix: str) -> Object:
        return {
            "id": f"{prefix}_{self._key}{len(self._output)}",
            "type": kind,
            "status": "in_progress",
        }

    def _part(self) -> Object:
        text = "".join(self._texts)
        if self._open and self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [],
            "logprobs": list(self._logprobs),
        }

    def _finished(self, item: Object) -> Object:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self, item: Object) -> Object:
        return {"item_id": item["id"], "output_index": len(self._output)}

    def _part_event(self, event: str, **fields: Any) -> Object:
        assert self._open
        return self._event(event, **self._place(self._open), content_index=0, **fields)

    def _event(self, event: str, **fields: Any) -> Object:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}


def _options(request: ResponsesRequest) -> Object:
    if other := next((t for t in request.tools if t.get("type") != "function"), None):
        raise invalid(
            "tools", f"has one of the type {other.get('type')!r:.40}. Give only functions"
        )
    tools = [{key: tool[key] for key in _FUNCTION_FIELDS if key in tool} for tool in request.tools]
    choice = request.tool_choice
    match choice:
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            tools, choice = allowed_tools(tools, allowed), mode
    text, wants_scores = request.text, "message.output_text.logprobs" in request.include
    return request.options() | {
        "max_new_tokens": token_limit(request.max_output_tokens),
        "json_schema": None if text.format.type == "text" else text.format.json_schema,
        "logprobs": request.top_logprobs if wants_scores or request.top_logprobs else None,
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "template_args": thinking_switches(request.reasoning.effort)
        | text.model_dump(include={"verbosity"}, exclude_none=True)
        | request.chat_template_kwargs,
    }
