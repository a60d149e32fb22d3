"""One request's way through the queue and back to its client."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pipeline import Reply, Stream
from pipeline.serve.failures import Failure, as_failure
from pipeline.serve.formats import Format, finish_reason
from pipeline.serve.schemas import Object
from pipeline.serve.worker import Job, Worker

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
        worker: Worker,
        open_stream: Callable[..., Stream],
        form: Format,
        *,
        streaming: bool,
        keep_alive: float,
    ) -> None:
        super().__init__()
        self._worker = worker
        self._open_stream = open_stream
        self._form = form
        self._streaming = streaming
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.place(self._streaming) as job:
            watcher = asyncio.create_task(_end_on_disconnect(job, receive))
            try:
                await self._submit(job)
                if self._streaming and job.outcome is None:
                    await self._send_events(job, send)
                else:
                    await self._whole(await job.result())(scope, receive, send)
            finally:
                watcher.cancel()
            logger.info("%s: %s", scope["path"], _summary(await job.result()))

    async def _submit(self, job: Job) -> None:
        """Tokenises beside the running reply, so that a bad request is refused without a wait."""
        try:
            self._worker.submit(job, await asyncio.to_thread(self._open_stream, cancel=job.cancel))
        except Exception as error:
            job.end(as_failure(error))

    def _whole(self, outcome: Reply | Failure) -> Response:
        if isinstance(outcome, Failure):
            return outcome.response()
        return JSONResponse(self._form.whole(outcome))

    async def _send_events(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        running = True
        while running:
            body = _events(map(self._form.chunk, await job.pieces(self._keep_alive)))
            if isinstance(job.outcome, Reply):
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


def _summary(outcome: Reply | Failure) -> str:
    """Counts only: neither a prompt nor a message that could quote one."""
    if isinstance(outcome, Failure):
        return f"{outcome.status_code} {outcome.code or 'failed'}"
    return (
        f"{outcome.prompt_tokens:,} tokens in ({outcome.cached_tokens:,} cached), "
        f"{len(outcome.token_ids):,} out at {outcome.tokens_per_second:.1f} a second, "
        f"{finish_reason(outcome)}"
    )
