"""Line editing. Its history lives in memory only, because chats are private."""

import os
import sys
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle


class LineEditor:
    def __init__(self, commands: Iterable[str], path_commands: Iterable[str]) -> None:
        # Only menus need the cursor's position, and a terminal that never answers delays input.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        paths = dict.fromkeys(path_commands, PathCompleter(expanduser=True))
        self._output = create_output(sys.stderr)
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            prompt_continuation="... ",
            key_bindings=keys,
            completer=NestedCompleter({name: paths.get(name) for name in commands}),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            output=self._output,
        )

    def read(self) -> str:
        """One message, with any pasted line breaks. Status lines appear above it meanwhile."""
        with create_app_session(output=self._output), patch_stdout():
            return self._session.prompt(handle_sigint=False)
