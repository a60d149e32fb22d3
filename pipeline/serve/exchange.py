"""One request's way through the queue and back to its client."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable
from itertools import starmap

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pipeline import AsyncStream
from pipeline.serve.failures import Failure, as_failure
from pipeline.serve.formats import Format, finish_reason
from pipeline.serve.jobs import Job, Jobs, Outcome
from pipeline.serve.schemas import Object

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks a reverse proxy not to hold chunks back
]
# Its default, ASCII, keeps out the characters that some clients take for line breaks.
_encode = json.JSONEncoder(separators=(",", ":")).encode

logger = logging.getLogger(__name__)


class Exchange(Response):
    """A response that watches for a disconnect for as long as its job waits or runs."""

    def __init__(
        self,
        jobs: Jobs,
        openers: list[Callable[[], AsyncStream]],
        form: Format,
        *,
        streaming: bool,
        keep_alive: float,
    ) -> None:
        super().__init__()
        self._jobs = jobs
        self._openers = openers  # one for each choice
        self._form = form
        self._streaming = streaming
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._jobs.place(len(self._openers), self._streaming) as job:
            watcher = asyncio.create_task(_end_on_disconnect(job, receive))
            try:
                await self._submit(job)
                if self._streaming and job.outcome is None:
                    await self._send_events(job, send)
                else:
                    await self._whole(await job.result())(scope, receive, send)
            finally:
                watcher.cancel()
            logger.info("%s: %s", scope["path"], _summary(await job.result(), self._form))

    async def _submit(self, job: Job) -> None:
        """Tokenises beside the running replies, so that a bad request is refused without a wait."""
        try:
            job.start(await asyncio.to_thread(lambda: [opener() for opener in self._openers]))
        except Exception as error:
            job.end(as_failure(error))

    def _whole(self, outcome: Outcome) -> Response:
        if isinstance(outcome, Failure):
            return outcome.response()
        return JSONResponse(self._form.whole(outcome))

    async def _send_events(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        running = True
        while running:
            body = _events(starmap(self._form.chunk, await job.updates(self._keep_alive)))
            if isinstance(job.outcome, list):
                body += _events(self._form.last_chunks(job.outcome)) + b"data: [DONE]\n\n"
            elif job.outcome:
                body += _events([job.outcome.body()])
            running = job.outcome is None
            body = body or b": keep-alive\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": running})


async def _end_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.end(Failure(499, "The client disconnected.", "disconnected"))


def _events(objects: Iterable[Object]) -> bytes:
    return "".join(f"data: {_encode(each)}\n\n" for each in objects).encode()


def _summary(outcome: Outcome, form: Format) -> str:
    """Counts only: neither a prompt nor a message that could quote one."""
    if isinstance(outcome, Failure):
        return f"{outcome.status_code} {outcome.code or 'failed'}"
    usage, speed = form.usage(outcome), sum(reply.tokens_per_second for reply in outcome)
    return (
        f"{usage['prompt_tokens']:,} tokens in "
        f"({usage['prompt_tokens_details']['cached_tokens']:,} cached), "
        f"{usage['completion_tokens']:,} out at {speed:.1f} a second, "
        + " and ".join(sorted(set(map(finish_reason, outcome))))
    )
