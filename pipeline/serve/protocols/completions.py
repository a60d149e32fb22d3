"""OpenAI's two completion endpoints: for chats, and for plain text."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from pipeline import ContextOverflow, Piece, Reply, StaticLLMPipeline, TokenLogprobs, ToolCallDelta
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
    Arguments,
    Generation,
    Protocol,
    allowed_tools,
    invalid,
    scored,
    spelling,
    thinking_switches,
)

MAX_CHOICES = 256

TokenIds = Annotated[list[int], Field(fail_fast=True)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")  # the chat template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Objects | None, expecting("text or a list of text parts")] = None
    tool_calls: Objects | None = None
    function_call: Object | None = None
    audio: Annotated[Object | None, only({})] = None
    images: Annotated[list[Any] | None, only([])] = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> Object | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format", "takes json_schema if, and only if, that is its type")
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None


class ChoicesRequest(OpenAIRequest):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logit_bias: Annotated[dict[TokenKey, float], Field(fail_fast=True)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1


class ChatRequest(ChoicesRequest):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]
        }
    )

    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Objects = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    modalities: Annotated[Strings, only(["text"])] = ["text"]
    chat_template_kwargs: Object = {}
    # These go to the template too.
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    verbosity: Verbosity | None = None


class CompletionRequest(ChoicesRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )

    prompt: Annotated[
        str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_CHOICES)],
        expecting(f"a text or a list of token ids, or a list of up to {MAX_CHOICES} of them"),
    ]
    logprobs: int | None = None
    best_of: int | None = None
    echo: bool = False
    suffix: Annotated[str, only("")] = ""


class _Choices(Protocol):
    """A response has ``n`` choices for each prompt."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, request: ChoicesRequest, prompts: list[Any], own: Arguments) -> None:
        if len(prompts) * request.n > MAX_CHOICES:
            raise invalid("n", f"times the number of prompts may be at most {MAX_CHOICES}")
        arguments, seed = request.options() | own, request.seed
        arguments |= {
            "max_new_tokens": token_limit(request.max_tokens, request.max_completion_tokens),
            "logit_bias": {int(token): bias for token, bias in request.logit_bias.items()} or None,
            "json_schema": request.response_format.wanted_schema(),
        }
        # Choice i of a prompt has the seed plus i, so that the choices differ.
        seeds = [seed if seed is None or not at else (seed + at) % 2**64 for at in range(request.n)]
        choices = [arguments | {"prompt": p, "seed": seed} for p in prompts for seed in seeds]
        self.generation = Generation(request.model, choices, request.stream)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if request.stream else self.whole_kind,
            "created": int(time.time()),
        }
        self._streams_usage = request.stream_options.include_usage
        self._choices_per_prompt = request.n

    def whole(self, replies: Sequence[Reply]) -> Object:
        choices = [
            {"index": at, "finish_reason": _finish_reason(reply)}
            | self._whole(at, reply)
            | reply.cited
            for at, reply in enumerate(replies)
        ]
        return self._with(choices) | {"usage": self._usage(replies)}

    def chunks(self, index: int, update: Piece | Reply) -> list[Object]:
        piece, reason = (
            (Piece(), _finish_reason(update)) if isinstance(update, Reply) else (update, None)
        )
        choice = {"index": index, "finish_reason": reason} | self._delta(index, piece)
        return [self._chunk(choice | (update.cited if isinstance(update, Reply) else {}))]

    def closing(self, replies: Sequence[Reply]) -> bytes:
        usage = [self._with([]) | {"usage": self._usage(replies)}] * self._streams_usage
        return self.framed(usage) + b"data: [DONE]\n\n"

    @abstractmethod
    def _whole(self, index: int, reply: Reply) -> Object: ...

    @abstractmethod
    def _delta(self, index: int, piece: Piece) -> Object: ...

    def _chunk(self, choice: Object) -> Object:
        return self._with([choice]) | ({"usage": None} if self._streams_usage else {})

    def _with(self, choices: list[Object]) -> Object:
        return self._head | {"model": self.model_name, "choices": choices}

    def _usage(self, replies: Sequence[Reply]) -> Object:
        """A prompt counts once, however many choices it has."""
        firsts = replies[:: self._choices_per_prompt]
        prompt_tokens = sum(reply.prompt_tokens for reply in firsts)
        completion_tokens = sum(len(reply.token_ids) for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


class ChatCompletions(_Choices):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        tools, choice = request.tools, request.tool_choice
        match choice:
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                tools, choice = allowed_tools(tools, allowed), mode
        variables = {"enable_thinking", "add_generation_prompt", "verbosity"}
        arguments = {
            "logprobs": request.top_logprobs if request.logprobs else None,
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "continue_final_message": request.continue_final_message,
            "template_args": thinking_switches(request.reasoning_effort)
            | request.model_dump(include=variables, exclude_none=True)
            | request.chat_template_kwargs,
        }
        super().__init__(request, [list(map(dict, request.messages))], arguments)

    def opening(self) -> list[Object]:
        """In order, as OpenAI's client needs the first chunk of each choice."""
        role = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk({"index": at} | role) for at in range(len(self.generation.choices))]

    def _whole(self, index: int, reply: Reply) -> Object:
        content = None if reply.tool_calls and not reply.text else reply.text
        message = reply.message | {"content": content, "refusal": None}
        return {"message": message, "logprobs": _chat_logprobs(reply.logprobs)}

    def _delta(self, index: int, piece: Piece) -> Object:
        delta: Object = {}
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = list(map(_call_delta, piece.tool_calls))
        return {"delta": delta, "logprobs": _chat_logprobs(piece.logprobs)}


class TextCompletions(_Choices):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest) -> None:
        prompt: Any = request.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        if request.best_of not in (None, request.n):
            raise invalid("best_of", "is supported only where it equals n")
        scores = {
            "logprobs": request.logprobs,
            "prompt_logprobs": request.logprobs if request.echo else None,
        }
        super().__init__(request, prompt if is_list else [prompt], scores)
        self._request = request
        self._texts = [_Text() for _ in self.generation.choices]

    def choices_for(self, llm: StaticLLMPipeline) -> list[Arguments]:
        choices, request = self.generation.choices, self._request
        for first in range(0, len(choices), request.n) if request.echo else ():
            ids = llm.encode(prompt := choices[first]["prompt"])
            if len(ids) > llm.max_context:
                raise ContextOverflow(len(ids), llm.max_context)
            echo = prompt if isinstance(prompt, str) else llm.decode(ids, control_tokens=True)
            for text in self._texts[first : first + request.n]:
                text.echo = echo
                if request.logprobs is not None:
                    text.first_token = llm.decode(ids[:1], control_tokens=True)
        return choices

    def _whole(self, index: int, reply: Reply) -> Object:
        return self._texts[index].added(reply)

    def _delta(self, index: int, piece: Piece) -> Object:
        return self._texts[index].added(piece)


class _Text:
    """One choice's text so far, into which its tokens' offsets point."""

    def __init__(self) -> None:
        self.echo = ""  # until it has been given out
        self.first_token: str | None = None  # of the prompt; it has no probability
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def added(self, more: Piece | Reply) -> Object:
        rows: list[tuple[str, float | None, Object | None, int]] = []
        if self.first_token is not None:
            echoed = list(map(self._row, more.prompt_logprobs))
            # Offsets are aligned at the end: the tokenizer may have put a token or a space first.
            shift = len(self.echo) - self._characters
            rows = [(self.first_token, None, None, 0)]
            rows += [(token, own, top, max(0, at + shift)) for token, own, top, at in echoed]
            self._characters = len(self.echo)
        rows += map(self._row, more.logprobs)
        text, self.echo, self.first_token = self.echo + more.text, "", None
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns = zip(names, zip(*rows, strict=True), strict=False)
        return {"text": text, "logprobs": dict(columns) or None}

    def _row(self, entry: TokenLogprobs) -> tuple[str, float, Object, int]:
        offset = self._characters
        self._characters += len(self._decoder.decode(entry.chosen.token_bytes))
        # Of two tokens that are spelled alike, the likelier one stands.
        top = {spelling(other): other.logprob for other in (entry.chosen, *reversed(entry.top))}
        return spelling(entry.chosen), entry.chosen.logprob, dict(reversed(top.items())), offset


def _finish_reason(reply: Reply) -> str:
    called = reply.tool_calls and reply.finish_reason == "stop"
    return "tool_calls" if called else reply.finish_reason


def _chat_logprobs(entries: Sequence[TokenLogprobs]) -> Object | None:
    return {"content": scored(entries), "refusal": None} if entries else None


def _call_delta(call: ToolCallDelta) -> Object:
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
