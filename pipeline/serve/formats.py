"""Pieces and replies, as the JSON objects of OpenAI's two completion endpoints."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pipeline import Candidate, Piece, Reply, TokenLogprobs, ToolCallDelta
from pipeline.serve.schemas import GenerationRequest, Object


class Format(ABC):
    """Writes one reply, either whole or as chunks."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, request: GenerationRequest) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if request.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = request.stream_options.include_usage

    def whole(self, reply: Reply) -> Object:
        choice = self._choice(self._content(reply), reply.logprobs, finish_reason(reply))
        return self._head | {"choices": [choice], "usage": _usage(reply)}

    def chunk(self, piece: Piece, reason: str | None = None) -> Object:
        chunk = self._head | {"choices": [self._choice(self._delta(piece), piece.logprobs, reason)]}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def last_chunks(self, reply: Reply) -> list[Object]:
        chunks = [self.chunk(Piece(), finish_reason(reply))]
        if self._streams_usage:
            chunks.append(self._head | {"choices": [], "usage": _usage(reply)})
        return chunks

    def _choice(
        self, content: Object, entries: Sequence[TokenLogprobs], reason: str | None
    ) -> Object:
        logprobs = self._logprobs(entries) if entries else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": reason}

    @abstractmethod
    def _content(self, reply: Reply) -> Object: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> Object: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Object: ...


class ChatFormat(Format):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _started = False

    def _content(self, reply: Reply) -> Object:
        content = None if reply.tool_calls and not reply.text else reply.text
        return {"message": reply.message | {"content": content, "refusal": None}}

    def _delta(self, piece: Piece) -> Object:
        delta: Object = {} if self._started else {"role": "assistant", "content": ""}
        self._started = True
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in piece.tool_calls]
        return {"delta": delta}

    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Object:
        content = [
            _scored(entry.chosen) | {"top_logprobs": [_scored(other) for other in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class CompletionFormat(Format):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, request: GenerationRequest) -> None:
        super().__init__(model, request)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def _content(self, reply: Reply) -> Object:
        return {"text": reply.text}

    def _delta(self, piece: Piece) -> Object:
        return {"text": piece.text}

    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Object:
        offsets = []
        for entry in entries:
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(entry.chosen.token_bytes))
        return {
            "tokens": [_spelling(entry.chosen) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": [
                {_spelling(other): other.logprob for other in (*entry.top, entry.chosen)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def finish_reason(reply: Reply) -> str:
    called = reply.tool_calls and reply.finish_reason == "stop"
    return "tool_calls" if called else reply.finish_reason


def _usage(reply: Reply) -> Object:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.token_ids),
        "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


def _call_delta(call: ToolCallDelta) -> Object:
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _scored(token: Candidate) -> Object:
    return {"token": _spelling(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}


def _spelling(token: Candidate) -> str:
    return token.token_bytes.decode(errors="backslashreplace")
