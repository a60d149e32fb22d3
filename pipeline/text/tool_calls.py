"""Separates the tool calls in an answer from its text."""

import json
import secrets
from typing import NoReturn

from pipeline.reply import ToolCall
from pipeline.text.markers import opens_with, split_at
from pipeline.text.tools import ToolUse

_BETWEEN_CALLS = " \t\r\n[],"


class CallSplitter:
    """Gives out each call when its closing brace arrives, so only whole calls ever appear.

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
        self._markup: list[str] = []  # read, and text again unless a call comes of it
        self._object = _ObjectScanner()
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
        self._take(len(self._unread) - len(self._unread.lstrip(_BETWEEN_CALLS)))
        closer = self._format.closer
        if self._unread.startswith("{"):
            self._read, self._object = self._call, _ObjectScanner()
        elif closer and self._unread.startswith(closer):
            self._take(len(closer))
            self._markup.clear()
            self._read = self._text
        elif closer.startswith(self._unread):
            return False
        else:
            self._give_up()
        return True

    def _call(self) -> bool:
        self._take(self._object.scan(self._unread))
        if not self._object.ended:
            return False
        call = self._parse(self._object)
        if call is None:
            self._give_up()
        else:
            self._calls.append(call)
            self._markup.clear()
            self._read, self._called, self.stopped = self._block, True, not self._tools.parallel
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

    def _parse(self, scanned: _ObjectScanner) -> ToolCall | None:
        source = "".join(scanned.characters)
        try:
            call = _loads(source)
            name = call.pop("name", None)
            call.pop("type", None)
            written = call.get("arguments", call.get("parameters", None if call else {}))
            if isinstance(written, str):
                arguments = written.encode().decode()  # refuses an escaped lone surrogate
            else:
                # The model's own text, so that numbers keep their digits.
                members = (source[start:end] for start, end in scanned.members)
                arguments = next((m for m in members if _loads(m) == written), json.dumps(written))
            if not isinstance(_loads(arguments), dict):
                return None
        except ValueError, RecursionError:
            return None
        if not isinstance(name, str) or name not in self._tools.functions:
            return None
        return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)


class _ObjectScanner:
    """Finds where a JSON object ends, and where the objects directly inside it lie."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self.members: list[tuple[int, int]] = []
        self.ended = False
        self._starts: list[int] = []
        self._in_string = self._escaped = False

    def scan(self, text: str) -> int:
        """How many characters of ``text`` belong to the object."""
        for count, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == "<":  # a marker has cut the object short
                self.ended = True
                return count
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._starts.append(len(self.characters))
            elif character == "}":
                start = self._starts.pop()
                if len(self._starts) == 1:
                    self.members.append((start, len(self.characters) + 1))
            self.characters.append(character)
            if not self._starts:
                self.ended = True
                return count + 1
        return len(text)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_loads = json.JSONDecoder(parse_constant=_not_json).decode
