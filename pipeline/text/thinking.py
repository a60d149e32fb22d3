"""Separates the thinking in a reply from its answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from pipeline.text.markers import opens_with, split_at
from pipeline.text.tool_formats import GPT_OSS, formats_in

OPEN, CLOSE = "<think>", "</think>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_LONGEST_HEADER = 300


class Thinking(Enum):
    """Where a reply stands."""

    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()

    @classmethod
    def after(cls, prompt_end: bytes) -> Thinking:
        """Templates open the block to make a model think, and close it to stop one."""
        prompt_end = prompt_end.rstrip()
        if prompt_end.endswith(OPEN.encode()):
            return cls.OPEN
        return cls.OVER if prompt_end.endswith(CLOSE.encode()) else cls.POSSIBLE

    @classmethod
    def within(cls, begun: str, markup: Markup) -> Thinking:
        """For a reply that continues the assistant's text ``begun``."""
        is_open = markup.open == OPEN and opens_with(begun, OPEN) and CLOSE not in begun
        return cls.OPEN if is_open else cls.OVER


class ThinkingSplitter:
    """Drops the markers and the white space around them."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        self._after_marker = state is Thinking.OPEN

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that ``text`` adds."""
        self._hold(text)
        reasoning = ""
        if self._state is Thinking.POSSIBLE:
            opens = opens_with(self._held, OPEN)
            if opens:
                self._pass(OPEN, Thinking.OPEN)
            elif opens is not None:
                self._state = Thinking.OVER
        if self._state is Thinking.OPEN:
            reasoning, self._held, found = split_at(self._held, CLOSE)
            if found:
                self._pass(CLOSE, Thinking.OVER)
        return reasoning, self.finish()[1] if self._state is Thinking.OVER else ""

    def finish(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._state is Thinking.OPEN else ("", held)

    def _pass(self, marker: str, state: Thinking) -> None:
        rest = self._held.partition(marker)[2]
        self._state, self._held, self._after_marker = state, "", True
        self._hold(rest)

    def _hold(self, text: str) -> None:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        self._held += text


class ChannelSplitter:
    """For gpt-oss, whose reply is several messages. Each has a header that says what it is."""

    def __init__(self, state: Thinking) -> None:
        self._in_header, self._is_thought = state is Thinking.POSSIBLE, state is Thinking.OPEN
        self._held = self._gap = ""

    def push(self, text: str) -> tuple[str, str]:
        """A call becomes a part of the answer, with its header in one spelling."""
        self._held += text
        reasoning = answer = ""
        while True:
            if self._in_header:
                header, found, rest = self._held.partition(_MESSAGE)
                if not found and _may_be_header(header):
                    return reasoning, answer
                header, self._held = (header, rest) if found else ("", header)
                recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
                self._in_header, self._is_thought = False, not recipient and "analysis" in header
                if recipient:
                    answer += GPT_OSS.opener + recipient[1] + GPT_OSS.call.after_name
                elif not self._is_thought:
                    answer, self._gap = answer + self._gap, "\n\n"
            body, self._held, self._in_header = split_at(self._held, _END)
            reasoning += body if self._is_thought else ""
            answer += "" if self._is_thought else body
            if not self._in_header:
                return reasoning, answer
            self._held = self._held.partition(_END)[2]

    def finish(self) -> tuple[str, str]:
        held, self._held = "" if self._in_header else self._held, ""
        return (held, "") if self._is_thought else ("", held)


def _may_be_header(text: str) -> bool:
    opens = (opens_with(text, start) is not False for start in ("<|", "to="))
    return len(text) < _LONGEST_HEADER and any(opens)


@dataclass(frozen=True)
class Markup:
    """How a family marks its thinking."""

    splitter: Callable[[Thinking], ThinkingSplitter | ChannelSplitter]
    open: str
    close: str
    gap: str  # what follows ``close``, as a grammar
    answer: str = ""  # comes before the answer

    @classmethod
    def of(cls, template_source: str) -> Markup:
        return _CHANNELS if GPT_OSS in formats_in(template_source) else _TAGS


_TAGS = Markup(ThinkingSplitter, OPEN, CLOSE, r"/\n{1,2}/?")
_CHANNELS = Markup(
    ChannelSplitter,
    f"<|channel|>analysis{_MESSAGE}",
    _END,
    '"<|start|>assistant"',
    f"<|channel|>final{_MESSAGE}",
)
