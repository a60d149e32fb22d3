"""Makes it safe and quick for the plugin to call Python in the middle of an inference."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

# Each callback must win the GIL. A busy thread keeps it this long, and by default for 5 ms.
_SWITCH_SECONDS = 2e-5
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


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
        # A signal's handler runs as a callback begins, before that can catch anything.
        in_main = threading.current_thread() is threading.main_thread()
        handlers = {n: h for n in _SIGNALS if in_main and callable(h := signal.getsignal(n))}
        try:
            _interval.shorten()
            for number, handler in handlers.items():
                signal.signal(number, partial(self.call, handler))
            yield
        except RuntimeError as error:
            raise self._raised or error from None
        finally:
            self._raised = None
            _interval.restore()
            for number, handler in handlers.items():
                if isinstance(now := signal.getsignal(number), partial) and now.args == (handler,):
                    signal.signal(number, handler)
