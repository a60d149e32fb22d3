"""This project, through its public API. Whatever it loads or compiles for a reply is timed."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

from llm_bench.timing import SAMPLED, Batch, Clock, Request, Timed
from pipeline import DeviceUnavailable, Reply, StaticLLMPipeline

_LONG_REPLY_PROMPT = 200
_AT_RANDOM = {"temperature": 100, "top_k": 0, "top_p": 1}


def opened(*arguments: Any, **options: Any) -> StaticLLMPipeline:
    """With every window of an NPU ready, so that no run of the CPU is taken for the NPU's."""
    llm = StaticLLMPipeline(*arguments, **options)
    if llm.npu_report():
        llm.compile_all()
        if llm.npu_failed:
            raise DeviceUnavailable(llm.device_reason)
    return llm


class Engine:
    def __init__(self, **options: Any) -> None:
        self._llm = opened(**options)

    def generate(self, request: Request) -> Timed:
        options = {"temperature": 0} if request.seed is None else SAMPLED | {"seed": request.seed}
        options |= _AT_RANDOM if request.at_random else {}
        options |= {"max_new_tokens": request.new_tokens, "ignore_eos": request.ignore_eos}
        if not request.continues:
            self._llm.reset()
        with _busy_thread() if request.busy_thread else self._replying(request.other_replies):
            clock = Clock()
            stream = self._llm.stream(request.prompt, **options)
            for piece in stream:
                clock.tick(piece.token_ids)
        assert stream.reply
        return clock.timed(stream.reply.tokens_per_step)

    def generate_many(self, batch: Batch) -> int:
        async def together() -> list[Reply]:
            replies = (
                self._llm.agenerate(prompt, max_new_tokens=limit, temperature=0, ignore_eos=True)
                for prompt, limit in zip(batch.prompts, batch.new_tokens, strict=True)
            )
            return await asyncio.gather(*replies)

        if batch.schema:
            replies = self._llm.generate_many(
                batch.prompts, json_schema=batch.schema, temperature=0
            )
        else:
            replies = asyncio.run(together())
        return sum(len(reply.token_ids) for reply in replies)

    @contextmanager
    def _replying(self, count: int) -> Iterator[None]:
        """Long replies, each read by a thread of its own."""
        prompts = ([first] * _LONG_REPLY_PROMPT for first in range(count))
        streams = [
            self._llm.stream(each, temperature=1, seed=0, ignore_eos=True) for each in prompts
        ]
        readers = [Thread(target=list, args=[stream]) for stream in streams if next(stream)]
        for reader in readers:
            reader.start()
        time.sleep(random.uniform(0.2, 0.4) if count else 0)  # to arrive at any point of a step
        try:
            yield
        finally:
            for stream, reader in zip(streams, readers, strict=True):
                stream.close()
                reader.join()


@contextmanager
def _busy_thread() -> Iterator[None]:
    """A thread that gives up the interpreter's lock only when it is made to."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()
