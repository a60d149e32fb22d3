"""The one thread that runs the model, and the bounded queue in front of it."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pipeline import Cancelled, Piece, Reply, Stream
from pipeline.serve.failures import Failure, as_failure


class Job:
    """One request. ``compute`` is for the model's thread, and the rest for the event loop."""

    def __init__(self, streaming: bool) -> None:
        self.cancel = threading.Event()
        self.stream: Stream | None = None
        self.outcome: Reply | Failure | None = None
        self._streaming = streaming
        self._pieces: deque[Piece] = deque()  # so the model never waits for a slow reader
        self._news = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def compute(self) -> None:
        if (stream := self.stream) is None:
            return
        try:
            for piece in stream:
                if self._streaming and _shows(piece):
                    self._pieces.append(piece)
                    if len(self._pieces) == 1:  # otherwise the loop has been woken already
                        self._loop.call_soon_threadsafe(self._news.set)
            outcome: Reply | Failure | None = stream.reply
        except Cancelled:
            return
        except Exception as error:
            outcome = as_failure(error)
        if not self.cancel.is_set():  # after a shutdown there is no loop to tell
            self._loop.call_soon_threadsafe(self.end, outcome)

    def end(self, outcome: Reply | Failure | None = None) -> None:
        """The first outcome stands. The model stops within one call, or never starts."""
        self.outcome = self.outcome or outcome
        self.stream = None
        self.cancel.set()
        self._news.set()

    async def pieces(self, patience: float) -> list[Piece]:
        """The new pieces. There are none if the job ends, or ``patience`` seconds pass, first."""
        try:
            async with asyncio.timeout(patience):
                while not self._pieces and self.outcome is None:
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            pass
        pieces = []
        while self._pieces:
            pieces.append(self._pieces.popleft())
        return pieces

    async def result(self) -> Reply | Failure:
        while self.outcome is None:
            self._news.clear()
            await self._news.wait()
        return self.outcome


class Worker:
    """Runs jobs one at a time, in the order in which they were submitted."""

    def __init__(self, max_queue: int) -> None:
        self._thread = ThreadPoolExecutor(1, "model")
        self._max_queue = max_queue
        self._jobs: set[Job] = set()
        self._stopping = False

    @property
    def unfinished(self) -> int:
        return sum(job.outcome is None for job in self._jobs)

    @contextmanager
    def place(self, streaming: bool) -> Iterator[Job]:
        """Holds a place for a job, which ends when the block does."""
        if self._stopping:
            raise _shutting_down()
        if self.unfinished > self._max_queue:
            message = f"The queue of {self._max_queue} is full. Try again, or raise --max-queue."
            raise Failure(429, message, "queue_full", headers={"Retry-After": "1"})
        job = Job(streaming)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.end()

    def submit(self, job: Job, stream: Stream) -> None:
        if job.outcome is None:
            job.stream = stream
            self._thread.submit(job.compute)

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.end(_shutting_down())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _shows(piece: Piece) -> bool:
    return bool(piece.text or piece.reasoning or piece.tool_calls or piece.logprobs)


def _shutting_down() -> Failure:
    return Failure(503, "The server is shutting down.", "shutting_down")
