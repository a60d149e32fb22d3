"""What generation gives back: pieces while it runs, and a reply at the end."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Message = dict[str, Any]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Candidate:
    """A token and its log-probability under the model, before any sampling option applies."""

    token_id: int
    token_bytes: bytes
    logprob: float


@dataclass(frozen=True)
class TokenLogprobs:
    chosen: Candidate
    top: tuple[Candidate, ...]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolCallDelta:
    """Call number ``index`` of a streamed reply. It arrives whole."""

    index: int
    arguments: str
    id: str
    name: str


@dataclass(frozen=True)
class Passage:
    """A part of a document that a retrofitted model has read."""

    document: str
    text: str


@dataclass(frozen=True)
class Piece:
    """What one token added. Its text is empty while a character or a marker is incomplete."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # in a piece of their own, before any other


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # every sampled token, an end token too
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    tokens_per_second: float  # after the first token
    steps: int  # model calls after the first token
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # from the prompt's second token on
    reasoning_tokens: int = 0
    passages: tuple[Passage, ...] = ()  # those that the model attended to during this reply

    @property
    def tokens_per_step(self) -> float:
        """Above 1 when drafted tokens were accepted."""
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0

    @property
    def message(self) -> Message:
        """The reply as a chat message, to append to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

    @property
    def cited(self) -> dict[str, Any]:
        """The passages as a field for JSON, or no field if there are none."""
        return {"passages": list(map(asdict, self.passages))} if self.passages else {}
