"""Separates the thinking at the start of a reply from its answer."""

from enum import Enum, auto

from pipeline.text.markers import opens_with, split_at

OPEN, CLOSE = "<think>", "</think>"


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
