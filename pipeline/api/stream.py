"""A reply that is read as it is computed, by a thread or by a coroutine."""

import asyncio
from typing import Self

from pipeline.api.driver import Driver
from pipeline.engine.sequence import Sequence
from pipeline.errors import Cancelled
from pipeline.reply import Piece, Reply


class _Reader:
    """What both streams share. Dropping one at any point closes its sequence."""

    def __init__(self, sequence: Sequence, driver: Driver) -> None:
        self._sequence, self._driver = sequence, driver
        self._started = self._closed = False

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once the last token has been computed."""
        return self._sequence.reply

    @property
    def running(self) -> bool:
        return not self._closed and self.reply is None

    def close(self) -> None:
        self._closed = True
        self._sequence.close()

    __del__ = close

    def _has_news(self) -> bool:
        return bool(self._sequence.unread) or self._sequence.is_finished

    def _take(self) -> Piece | None:
        """The next piece, or None at the end. An error comes after the pieces before it."""
        if self._closed:
            return None
        if self._sequence.unread:
            return self._sequence.unread.popleft()
        if self._sequence.error:
            raise self._sequence.error
        return None


class Stream(_Reader):
    """Yields a ``Piece`` for each token."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            if not self._started:
                self._started = self._sequence.waits_for_reader = True
                self._driver.start(self._sequence)
            self._driver.step_until(self._has_news)
            piece = self._take()
        except BaseException:
            self.close()  # the sampler may be half-way through a token
            raise
        if piece is None:
            raise StopIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Reader):
    """Yields a ``Piece`` for each token. Once it is awaited, a thread computes it to its end."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if (piece := await self._next(only_the_end=False)) is None:
            raise StopAsyncIteration
        return piece

    async def finish(self) -> Reply:
        """Waits for the whole reply."""
        await self._next(only_the_end=True)
        if self.reply is None:
            raise Cancelled("The stream has been closed.")
        return self.reply

    def close(self) -> None:
        super().close()
        self._sequence.tell()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _next(self, only_the_end: bool) -> Piece | None:
        sequence, loop, news = self._sequence, asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if sequence.is_finished or not only_the_end:
                try:
                    loop.call_soon_threadsafe(news.set)
                except RuntimeError:  # the loop has closed
                    sequence.close()

        try:
            sequence.listeners.add(wake)
            if not self._started:
                self._started = True
                self._driver.start(sequence)
            if not sequence.is_finished:
                self._driver.step_in_background(sequence)
            while not (sequence.is_finished if only_the_end else self._has_news()):
                await news.wait()
                news.clear()
            if only_the_end and sequence.error and not self._closed:
                raise sequence.error
            return None if only_the_end else self._take()
        except BaseException:
            self.close()
            raise
        finally:
            sequence.listeners.discard(wake)
