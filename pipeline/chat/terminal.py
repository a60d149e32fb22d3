"""The interactive loop: messages, slash commands and Ctrl-C."""

import os
import re
import shlex
import signal
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from pipeline.api import DiskCache
from pipeline.chat.display import Display
from pipeline.chat.editor import QUOTE, LineEditor, unquoted
from pipeline.chat.session import Session
from pipeline.cli.documents import as_messages
from pipeline.cli.model import for_another_model, open_pipeline
from pipeline.errors import Cancelled, InvalidInput, PipelineError

HELP = f"""\
/clear           start again; the system prompt stays
/retry           answer the last message again
/undo            take back the last message and its reply
/read PATH       put a text, PDF or .docx file, a folder or a pattern into the chat
/save PATH       write the chat and its cache to a file
/load PATH       continue a saved chat
/model NAME      go on with another model; alone, it lists those on disk
/system TEXT     set the system prompt; alone, it shows it
/set NAME VALUE  such as temperature 0.5, think off, or seed default
/stats           context in use, and the speed of the last reply
/help, /?        this list
/exit, /bye      leave; so does Ctrl-D
Ctrl-C stops a reply. // starts a message with a slash.
For several lines, put {QUOTE} before and after them, or press Alt-Enter."""

# A command and its argument. Only that of /system or /set may have several lines.
_COMMAND = re.compile(r"(/[a-zA-Z]+|/\?)(?:[ \t]+((?:(?<=/system )|(?<=/set ))(?s:.*)|.*))?")
_FAREWELLS = ("/exit", "/bye", "/quit")


class Terminal:
    def __init__(self, session: Session, display: Display, args: Namespace) -> None:
        """``args`` are those that the session's model was opened with."""
        self._session, self._display, self._args = session, display, args
        self._commands: dict[str, Callable[[], None]] = {
            "/clear": session.clear,
            "/retry": session.retry,
            "/undo": session.undo,
            "/stats": session.show_stats,
            "/help": partial(display.note, HELP),
            "/?": partial(display.note, HELP),
        }
        self._text_commands: dict[str, Callable[[str], None]] = {
            "/model": self._change_model,
            "/system": self._set_system,
            "/set": self._set,
        }
        self._path_commands: dict[str, Callable[[Path], None]] = {
            "/read": lambda path: session.read(*as_messages(str(path))),
            "/save": session.save,
            "/load": session.load,
        }

    def run(self, documents: list[str]) -> None:
        names = [*self._commands, *self._text_commands, *self._path_commands, *_FAREWELLS]
        editor = LineEditor(names, self._path_commands)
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
                    preparing.cancel()  # if it is running, it yields to the next request
                if line.strip().lower() in _FAREWELLS:
                    return
                if line.strip():
                    self._attempt(partial(self._obey, line))

    def _obey(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.strip())
        if (quoted := unquoted(line)) is not None:
            self._session.ask(quoted)
            return
        if command is None:
            self._session.ask(line[1:] if line.startswith("//") and "\n" not in line else line)
            return
        name, argument = command[1].lower(), command[2]
        if name in self._path_commands:
            if not argument:
                raise InvalidInput(f"{name} needs a file: {name} PATH")
            self._path_commands[name](_path(argument))
        elif name in self._text_commands:
            self._text_commands[name](argument or "")
        elif name not in self._commands:
            raise InvalidInput(f"Unknown command {line.strip()}. /help lists the commands.")
        elif argument:
            raise InvalidInput(f"{name} takes nothing after it.")
        else:
            self._commands[name]()

    def _set_system(self, text: str) -> None:
        quoted = unquoted(text)
        self._session.set_system(text if quoted is None else quoted or "default")

    def _set(self, setting: str) -> None:
        name, _, text = setting.partition(" ")
        if name == "system":  # as in Ollama
            self._set_system(text)
        else:
            self._session.set(setting)

    def _change_model(self, name: str) -> None:
        cache = DiskCache(self._args.cache_dir)
        if not name:
            names = [model.name for model in cache.models()]
            self._display.note("\n".join(["On this disk:", *names]))
            return
        stored = cache.find_model(name)
        source = (stored.source, stored.weights) if stored else (_as_typed(name), None)
        args = for_another_model(self._args, *source)
        self._session.close()  # first, as the memory may not hold both
        self._session.cancel.set()  # so that the first Ctrl-C stops a download
        try:
            self._session.use(open_pipeline(args))
            if self._args.retrieval:
                self._display.note("--retrieval was for the first model, and is now off.")
            self._args = args
        except (PipelineError, MemoryError, OSError, KeyboardInterrupt) as error:
            self._display.note(f"Error: {error}" if str(error) else f"{name} was not loaded.")
            self._session.close()
            self._session.use(open_pipeline(self._args))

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
    return Path(os.path.expanduser(_as_typed(argument))).absolute()  # noqa: PTH111 (Path's can raise)


def _as_typed(argument: str) -> str:
    """Terminals put quotes around a file that is dragged into them, or escape its spaces."""
    if "\0" in argument:
        raise InvalidInput("A path cannot hold a NUL character.")
    if os.name == "nt":  # where a backslash is no escape
        return argument[1:-1] if argument[0] == argument[-1] in "'\"" else argument
    with suppress(ValueError):  # an apostrophe, or several words
        (word,) = shlex.split(argument)
        return argument if os.path.lexists(argument) else word
    return argument
