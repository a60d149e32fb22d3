"""A reply that is computed as it is read."""

from collections import deque
from collections.abc import Callable
from typing import Self

from pipeline.engine.sequence import Sequence
from pipeline.reply import Piece, Reply


class Stream:
    """Yields a ``Piece`` for each token. It may be dropped at any point."""

    def __init__(self, sequence: Sequence, step: Callable[["Stream"], list[Piece]]) -> None:
        self._sequence = sequence
        self._step = step
        self._pending: deque[Piece] = deque()
        self._closed = False

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once the last token has been computed."""
        return self._sequence.reply

    @property
    def running(self) -> bool:
        return not self._closed and self.reply is None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            while self.running and not self._pending:
                self._pending += self._step(self)
        except BaseException:
            self.close()  # the sampler may be half-way through a token
            raise
        if not self._pending:
            raise StopIteration
        return self._pending.popleft()

    def close(self) -> None:
        self._closed = True
        self._pending.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
