"""The interactive loop: messages, slash commands and Ctrl-C."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from pipeline.chat.display import Display
from pipeline.chat.editor import LineEditor
from pipeline.chat.session import Session
from pipeline.cli.documents import as_message
from pipeline.errors import Cancelled, InvalidInput, PipelineError

HELP = """\
/clear       start again; the system prompt stays
/retry       answer the last message again
/read PATH   put a text file into the chat
/save PATH   write the chat and its cache to a file
/load PATH   continue a saved chat
/stats       context in use, and the speed of the last reply
/help        this list
/exit        leave; so does Ctrl-D
Ctrl-C stops a reply. Alt-Enter starts a new line. // starts a message with a slash."""

_COMMAND = re.compile(r"(/[a-zA-Z]+)(?:[ \t]+(.*))?")


class Terminal:
    def __init__(self, session: Session, display: Display) -> None:
        self._session = session
        self._display = display
        self._commands: dict[str, Callable[[], None]] = {
            "/clear": session.clear,
            "/retry": session.retry,
            "/stats": session.show_stats,
            "/help": partial(display.note, HELP),
        }
        self._path_commands: dict[str, Callable[[Path], None]] = {
            "/read": lambda path: session.read(as_message(str(path))),
            "/save": session.save,
            "/load": session.load,
        }

    def run(self, documents: list[str]) -> None:
        editor = LineEditor([*self._commands, *self._path_commands, "/exit"], self._path_commands)
        with (
            ThreadPoolExecutor(1, "prepare") as background,
            closing(self._session),  # before the executor waits for what it is preparing
            self._cancelling_on_interrupt(),
        ):
            if documents:
                self._attempt(partial(self._session.read, *documents))
            self._display.note("Type a message, or /help.")
            while True:
                preparing = background.submit(self._session.prepare)
                try:
                    line = editor.read()
                except KeyboardInterrupt:
                    self._display.note("To leave, type /exit or press Ctrl-D.")
                    continue
                except EOFError:
                    return
                finally:
                    preparing.cancel()  # if it has not started; otherwise it gives way by itself
                if line.strip().lower() in ("/exit", "/quit"):
                    return
                if line.strip():
                    self._attempt(partial(self._obey, line))

    def _obey(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.strip())
        if command is None:
            self._session.ask(line[1:] if line.startswith("//") and "\n" not in line else line)
            return
        name, argument = command[1].lower(), command[2]
        if name in self._path_commands:
            if not argument:
                raise InvalidInput(f"{name} needs a file: {name} PATH")
            self._path_commands[name](_path(argument))
        elif name not in self._commands:
            raise InvalidInput(f"Unknown command {line.strip()}. /help lists the commands.")
        elif argument:
            raise InvalidInput(f"{name} takes nothing after it.")
        else:
            self._commands[name]()

    def _attempt(self, action: Callable[[], None]) -> None:
        """Whatever goes wrong with one line, the chat goes on."""
        self._session.cancel.clear()
        try:
            action()
        except Cancelled, KeyboardInterrupt:
            self._display.note("Stopped.")
        except PipelineError as error:
            self._display.note(f"Error: {error}")
        self._session.cancel.clear()

    @contextmanager
    def _cancelling_on_interrupt(self) -> Iterator[None]:
        """Ctrl-C lets the current model call end. A second one does not wait."""
        cancel = self._session.cancel

        def interrupt(*_: object) -> None:
            if cancel.is_set():
                raise KeyboardInterrupt
            cancel.set()

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _path(argument: str) -> Path:
    """Terminals put quotes around a file that is dragged into them."""
    if "\0" in argument:
        raise InvalidInput("A path cannot hold a NUL character.")
    if argument[0] == argument[-1] and argument[0] in "'\"":
        argument = argument[1:-1]
    return Path(os.path.expanduser(argument)).absolute()  # noqa: PTH111 (Path's can raise)
