"""Pieces and replies, as the JSON objects of OpenAI's two completion endpoints."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from pipeline import Candidate, Piece, Reply, TokenLogprobs, ToolCallDelta
from pipeline.serve.schemas import GenerationRequest, Object


class Format:
    """Writes the response to one request, which has one or more choices."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str
    choice_kind: type[Choice]

    def __init__(self, model: str, request: GenerationRequest) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if request.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = request.stream_options.include_usage
        self._choices_per_prompt = request.n
        self._choices: defaultdict[int, Choice] = defaultdict(self.choice_kind)

    def whole(self, replies: Sequence[Reply]) -> Object:
        choices = [{"index": at} | self._choices[at].whole(each) for at, each in enumerate(replies)]
        return self._head | {"choices": choices, "usage": self.usage(replies)}

    def chunk(self, index: int, update: Piece | Reply) -> Object:
        chunk = self._head | {"choices": [{"index": index} | self._choices[index].chunk(update)]}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def last_chunks(self, replies: Sequence[Reply]) -> list[Object]:
        return [self._head | {"choices": [], "usage": self.usage(replies)}] * self._streams_usage

    def usage(self, replies: Sequence[Reply]) -> Object:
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


class Choice(ABC):
    """Writes one reply, either whole or as chunks."""

    def whole(self, reply: Reply) -> Object:
        return self._content(reply) | self._ending(reply.logprobs, finish_reason(reply))

    def chunk(self, update: Piece | Reply) -> Object:
        """The last one is for the reply itself."""
        if isinstance(update, Reply):
            return self._delta(Piece()) | self._ending((), finish_reason(update))
        return self._delta(update) | self._ending(update.logprobs, None)

    def _ending(self, entries: Sequence[TokenLogprobs], reason: str | None) -> Object:
        return {"logprobs": self._logprobs(entries) if entries else None, "finish_reason": reason}

    @abstractmethod
    def _content(self, reply: Reply) -> Object: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> Object: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Object: ...


class ChatChoice(Choice):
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


class CompletionChoice(Choice):
    def __init__(self) -> None:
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


class ChatFormat(Format):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    choice_kind = ChatChoice


class CompletionFormat(Format):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    choice_kind = CompletionChoice


def finish_reason(reply: Reply) -> str:
    called = reply.tool_calls and reply.finish_reason == "stop"
    return "tool_calls" if called else reply.finish_reason


def _call_delta(call: ToolCallDelta) -> Object:
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _scored(token: Candidate) -> Object:
    return {"token": _spelling(token), "logprob": token.logprob, "bytes": list(token.token_bytes)}


def _spelling(token: Candidate) -> str:
    return token.token_bytes.decode(errors="backslashreplace")
