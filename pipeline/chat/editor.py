"""Line editing. Its history lives in memory only, because chats are private."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import nullcontext

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle

QUOTE = '"""'
_OPEN_QUOTE = re.compile(rf"\s*(/\w+ +(\w+ +)?)?{QUOTE}(?!.*{QUOTE}).*", re.DOTALL)


class LineEditor:
    def __init__(self, commands: Collection[str], path_commands: Collection[str]) -> None:
        # Only menus need the cursor's position, and a terminal that never answers delays input.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        keys = KeyBindings()

        @keys.add("escape", "enter")
        @keys.add("enter", filter=Condition(self._is_quote_open))
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            prompt_continuation="... ",
            key_bindings=keys,
            completer=_CommandCompleter(commands, path_commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            output=None if sys.stdout.isatty() else create_output(sys.stderr),
        )

    def read(self) -> str:
        """One message, with any pasted line breaks. Status lines appear above it meanwhile."""
        with patch_stdout() if sys.stdout.isatty() else nullcontext():
            return self._session.prompt(handle_sigint=False)

    def _is_quote_open(self) -> bool:
        return _OPEN_QUOTE.fullmatch(self._session.default_buffer.text) is not None


def unquoted(text: str) -> str | None:
    """What lies between two QUOTEs, if they are around the whole text."""
    found = re.fullmatch(rf"\s*{QUOTE}\n?(.*?)\n?{QUOTE}\s*", text, re.DOTALL)
    return found[1] if found else None


class _CommandCompleter(Completer):
    def __init__(self, commands: Collection[str], path_commands: Collection[str]) -> None:
        self._commands = commands
        self._path_commands = path_commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if not space:
            yield from (Completion(c, -len(word)) for c in self._commands if c.startswith(word))
        elif word in self._path_commands:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), event)
