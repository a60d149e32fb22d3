"""Lets threads share one pipeline."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.api.stream import Stream
from pipeline.errors import PipelineBusy


class PipelineLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()  # threads
        self._streaming: tuple[weakref.ref[Stream], int] | None = None

    @contextmanager
    def take(self) -> Iterator[None]:
        thread = threading.get_ident()
        self._waiting.add(thread)
        try:
            with self._lock:
                self._waiting.discard(thread)
                yield
        finally:
            self._waiting.discard(thread)

    def nobody_waits(self) -> bool:
        return not self._waiting

    def claim(self, stream: Stream) -> None:
        """Two threads that streamed in turns would each recompute their prompt for every token."""
        thread = threading.get_ident()
        if self._streaming:
            other, other_thread = self._streaming[0](), self._streaming[1]
            if (
                other is not None
                and other is not stream
                and other.running
                and other_thread != thread
            ):
                raise PipelineBusy(
                    "Another thread is streaming from this pipeline. Finish or close that stream, "
                    "or use generate(), which waits its turn."
                )
        self._streaming = weakref.ref(stream), thread
