"""Makes it safe and quick for the plugin to call Python in the middle of an inference."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# Each callback waits for the GIL, which a busy thread holds for the switch interval (usually 5 ms).
_SWITCH_SECONDS = 2e-5
_SIGNAL_NAMES = (
    "SIGINT",
    "SIGTERM",
    "SIGALRM",
    "SIGHUP",
    "SIGQUIT",
    "SIGBREAK",
    "SIGUSR1",
    "SIGUSR2",
)
_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


class _SwitchInterval:
    """Short while any thread is in a step, and the program's own at all other times."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._own = 0.0

    def shorten(self) -> None:
        with self._lock:
            if not self._threads:
                self._own = sys.getswitchinterval()
            self._threads.add(threading.get_ident())
            sys.setswitchinterval(min(self._own, _SWITCH_SECONDS))

    def restore(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())
            if not self._threads:
                sys.setswitchinterval(self._own + 5e-7)  # Python cuts it to whole microseconds


_interval = _SwitchInterval()


class Callbacks:
    """The plugin turns an exception into text. This keeps the exception, and raises it again."""

    def __init__(self) -> None:
        self._raised: BaseException | None = None

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            function(*arguments)
        except BaseException as error:
            self._raised = error
            raise

    @contextmanager
    def allowed(self) -> Iterator[None]:
        with signals_deferred():
            try:
                _interval.shorten()
                yield
                if self._raised:  # with one thread, the plugin can drop it and go on
                    raise self._raised
            except RuntimeError as error:
                raise self._raised or error from None
            finally:
                self._raised = None
                _interval.restore()


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Delays Python's signal handlers until the block ends.

    Otherwise one could raise as a callback is entered, before ``Callbacks.call`` can catch it.
    """
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _SIGNALS if in_main and callable(h := signal.getsignal(n))}
    received: list[int] | None = []

    def defer(number: int, frame: FrameType | None) -> None:
        if received is None:  # another signal has cut the restoring short
            handlers[number](number, frame)
        else:
            received.append(number)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            deferred, received = received or [], None
        with ExitStack() as calls:  # each runs, even if an earlier one raises
            for number in reversed(deferred):
                calls.callback(handlers[number], number, None)
