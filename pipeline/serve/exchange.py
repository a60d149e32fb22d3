"""One request's way through the queue and back to its client."""

import asyncio
import logging

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pipeline import AsyncStream, Reply, StaticLLMPipeline
from pipeline.serve.failures import Failure, Refusal, as_failure
from pipeline.serve.jobs import Job, Jobs
from pipeline.serve.models import Models
from pipeline.serve.protocols.bodies import Object
from pipeline.serve.protocols.common import Protocol, compact

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks a reverse proxy not to hold chunks back
]
_OPENING_SECONDS = 0.05  # a first token that comes so soon shares a write with the opening

logger = logging.getLogger(__name__)


class Exchange(Response):
    """A response that watches for a disconnect for as long as its job waits or runs."""

    def __init__(self, protocol: Protocol, models: Models, jobs: Jobs, keep_alive: float) -> None:
        super().__init__()
        self._protocol, self._generation = protocol, protocol.generation
        self._models, self._jobs, self._keep_alive = models, jobs, keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        with self._jobs.place(max(1, len(generation.choices)), generation.streaming) as job:
            watcher = asyncio.create_task(_end_on_disconnect(job, receive))
            # A disconnect does not cancel this task, which could leave a model half loaded.
            running = asyncio.create_task(self._run(job))
            try:
                await job.begun.wait()
                if generation.streaming and not isinstance(job.outcome, Failure):
                    await self._stream(job, send)
                elif isinstance(outcome := await job.result(), Failure):
                    return await Refusal(outcome)(scope, receive, send)
                else:
                    await json_response(self._protocol.whole(outcome))(scope, receive, send)
            finally:
                watcher.cancel()
                job.end()
                await running
            logger.info("%s: %s", scope["path"], _summary(await job.result()))
        return None

    async def _run(self, job: Job) -> None:
        """Tokenises in a thread, so that a bad request is refused while other replies run."""
        try:
            async with self._models.using(
                self._generation.model, lambda: job.outcome is None
            ) as loaded:
                self._protocol.model_name = loaded.card.name
                job.start(await asyncio.to_thread(self._open_streams, loaded.llm))
                await job.result()
        except Exception as error:
            job.end(as_failure(error))

    def _open_streams(self, llm: StaticLLMPipeline) -> list[AsyncStream]:
        return [llm.astream(**arguments) for arguments in self._protocol.choices_for(llm)]

    async def _stream(self, job: Job, send: Send) -> None:
        protocol = self._protocol
        headers = [(b"content-type", protocol.media_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        chunks, running = protocol.opening(), True
        while running:
            patience = min(_OPENING_SECONDS, self._keep_alive) if chunks else self._keep_alive
            for index, update in await job.updates(patience):
                chunks += protocol.chunks(index, update)
            if isinstance(job.outcome, Failure):
                chunks.append(protocol.failing(job.outcome))
            body, chunks, running = protocol.framed(chunks), [], job.outcome is None
            body += protocol.closing(job.outcome) if isinstance(job.outcome, list) else b""
            body = body or (protocol.keep_alive() if running else b"")
            await send({"type": "http.response.body", "body": body, "more_body": running})


def json_response(body: Object) -> Response:
    """JSONResponse cannot write a lone surrogate, which a response may repeat."""
    return Response(compact(body), media_type="application/json")


async def _end_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.end(Failure(499, "The client disconnected.", "disconnected"))


def _summary(outcome: list[Reply] | Failure) -> str:
    """Counts only: neither a prompt nor a message that could quote one."""
    if isinstance(outcome, Failure):
        return outcome.summary
    if not outcome:
        return "the model is loaded"
    return (
        f"{sum(reply.prompt_tokens for reply in outcome):,} tokens in "
        f"({sum(reply.cached_tokens for reply in outcome):,} cached), "
        f"{sum(len(reply.token_ids) for reply in outcome):,} out "
        f"at {sum(reply.tokens_per_second for reply in outcome):.1f} a second, "
        + " and ".join(sorted({reply.finish_reason for reply in outcome}))
    )
