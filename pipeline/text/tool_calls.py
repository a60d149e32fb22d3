"""Separates the tool calls in an answer from its text."""

import secrets
from string import ascii_letters, digits

from pipeline.reply import ToolCall
from pipeline.text.call_reading import CallScanner, read_call
from pipeline.text.markers import opens_with, split_at
from pipeline.text.tool_formats import JSON_CALL, ToolFormat
from pipeline.text.tools import ToolUse

_BETWEEN_CALLS = " \t\r\n[],"


class CallSplitter:
    """Gives out each call when its end arrives, so only whole calls ever appear.

    What looked like a call but is malformed, cut off or for an unknown tool is given out as
    text, just as the model wrote it.
    """

    def __init__(self, tools: ToolUse, only_at_start: bool = False) -> None:
        """``only_at_start`` is for answers in JSON, whose strings may spell a marker."""
        self._tools = tools
        self._format = tools.format
        self._read = self._start if only_at_start or not tools.format.opener else self._text
        self._after_block = self._rest if self._read == self._start else self._text
        self._unread = ""
        self._markup: list[str] = []  # consumed, and given out as text if no call results
        self._scanner = CallScanner(JSON_CALL)
        self._texts: list[str] = []
        self._calls: list[ToolCall] = []
        self._called = False
        self.stopped = False  # the one call that was allowed is complete

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._unread += text
        while self._unread and not self.stopped and self._read():
            pass
        added = "".join(self._texts), self._calls
        self._texts, self._calls = [], []
        return added

    def finish(self) -> str:
        rest = "".join(self._markup) + self._unread
        if self._called and self._read != self._call:
            # What is left of the last call's wrapping is not text.
            if self.stopped or not rest.strip():
                return ""
            if self._read == self._block and self._format.closer.startswith(rest.strip(" \n]")):
                return ""
        return rest

    # Each state reads what it can, and says whether to go on without waiting for more text.

    def _start(self) -> bool:
        opens = opens_with(self._unread, self._format.opener or "{")
        if opens:
            self._open()
        elif opens is not None:
            self._read = self._rest
        return opens is not None

    def _text(self) -> bool:
        text, self._unread, found = split_at(self._unread, self._format.opener)
        self._texts.append(text)
        if found:
            self._open()
        return found

    def _rest(self) -> bool:
        self._texts.append(self._unread)
        self._unread = ""
        return False

    def _block(self) -> bool:
        closer, syntax = self._format.closer, self._format.call
        self._take(len(self._unread) - len(self._unread.lstrip(_BETWEEN_CALLS.replace(closer, ""))))
        unread, start = self._unread, syntax.before_name
        if unread.startswith("{"):  # models fall back on JSON, whatever they were taught
            self._read, self._scanner = self._call, CallScanner(JSON_CALL)
        elif unread.startswith(start) if start else unread[:1].isalnum() or unread[:1] == "_":
            self._read, self._scanner = self._call, CallScanner(syntax)
        elif closer and unread.startswith(closer):
            self._take(len(closer))
            self._markup.clear()
            self._read = self._text
        elif closer.startswith(unread) or start.startswith(unread):
            return False
        else:
            self._give_up()
        return True

    def _call(self) -> bool:
        self._take(self._scanner.scan(self._unread))
        if not self._scanner.ended:
            return False
        if call := read_call(self._scanner, self._tools.functions):
            self._calls.append(ToolCall(_new_id(self._format), *call))
            self._markup.clear()
            self._read, self._called, self.stopped = self._block, True, not self._tools.parallel
        elif self._called and self._scanner.is_closed:  # those after it in the list may be good
            self._texts.append(self._scanner.source)
            self._markup.clear()
            self._read = self._block
        else:
            self._give_up()
        return True

    def _open(self) -> None:
        self._take(self._unread.index(self._format.opener) + len(self._format.opener))
        self._read = self._block

    def _take(self, count: int) -> None:
        self._markup.append(self._unread[:count])
        self._unread = self._unread[count:]

    def _give_up(self) -> None:
        self._texts += self._markup
        self._markup.clear()
        self._read = self._after_block


def _new_id(form: ToolFormat) -> str:
    if form.short_ids:
        return "".join(secrets.choice(ascii_letters + digits) for _ in range(9))
    return f"call_{secrets.token_hex(12)}"
