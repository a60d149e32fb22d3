"""The requests under way, and the bound on their number. Only the event loop may use these."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import starmap

from pipeline import AsyncStream, Piece, Reply
from pipeline.serve.failures import Failure, as_failure, request_ended

Outcome = list[Reply] | Failure
Update = tuple[int, Piece | Reply]  # of the choice with that index


class Job:
    """One request, with a stream for each of its choices."""

    def __init__(self, choices: int, streaming: bool) -> None:
        self.choices = choices
        self.outcome: Outcome | None = None
        self.begun = asyncio.Event()  # it has its streams, or has failed
        self._ended = asyncio.Event()
        self._streaming = streaming
        self._streams: list[AsyncStream] = []
        self._updates: list[Update] = []  # unbounded, so the model never waits for a slow reader
        self._news = asyncio.Event()

    def start(self, streams: list[AsyncStream]) -> None:
        if self.outcome is None:
            self._streams = streams
            # The loop holds a task only weakly, so this reference keeps it alive.
            self._task = asyncio.create_task(self._collect(streams))
            self.begun.set()

    def end(self, outcome: Outcome | None = None) -> None:
        """The first outcome stands. The model leaves this job out from its next call on."""
        if self.outcome is None:
            self.outcome = request_ended() if outcome is None else outcome
        while self._streams:
            self._streams.pop().close()
        for event in (self.begun, self._news, self._ended):
            event.set()

    async def updates(self, patience: float) -> list[Update]:
        """Waits for new updates. Empty if the job ends, or ``patience`` seconds pass, first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not self._updates and self.outcome is None:
                    self._news.clear()
                    await self._news.wait()
        updates, self._updates = self._updates, []
        return updates

    async def result(self) -> Outcome:
        await self._ended.wait()
        assert self.outcome is not None
        return self.outcome

    async def _collect(self, streams: list[AsyncStream]) -> None:
        try:
            self.end(await asyncio.gather(*starmap(self._read, enumerate(streams))))
        except Exception as error:
            self.end(self.outcome or as_failure(error))

    async def _read(self, index: int, stream: AsyncStream) -> Reply:
        if self._streaming:
            async for piece in stream:
                if piece != Piece(token_ids=piece.token_ids):  # it has more than ids to send
                    self._report(index, piece)
        self._report(index, reply := await stream.finish())
        return reply

    def _report(self, index: int, update: Piece | Reply) -> None:
        self._updates.append((index, update))
        self._news.set()


class Jobs:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._jobs: set[Job] = set()
        self._stopping = False

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self._jobs if job.outcome is None]

    @contextmanager
    def place(self, choices: int, streaming: bool) -> Iterator[Job]:
        """Holds a place for a job, which ends when the block does."""
        if self._stopping:
            raise _shutting_down()
        if sum(job.choices for job in self.unfinished) > self._max_queue:
            message = f"The queue of {self._max_queue} is full. Try again, or raise --max-queue."
            raise Failure(429, message, "queue_full", headers={"Retry-After": "1"})
        job = Job(choices, streaming)
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.end()

    def stop(self) -> None:
        self._stopping = True
        for job in self._jobs:
            job.end(_shutting_down())


def _shutting_down() -> Failure:
    return Failure(503, "The server is shutting down.", "shutting_down")
