"""This project, through its public API. Whatever it loads or compiles for a reply is timed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import Thread
from typing import Any

from llm_bench.timing import SAMPLED, Clock, Request, Timed
from pipeline import StaticLLMPipeline


class Engine:
    def __init__(self, **options: Any) -> None:
        self._llm = StaticLLMPipeline(**options)

    def generate(self, request: Request) -> Timed:
        options = {"temperature": 0} if request.seed is None else SAMPLED | {"seed": request.seed}
        options |= {"max_new_tokens": request.new_tokens, "ignore_eos": request.ignore_eos}
        if not request.continues:
            self._llm.reset()
        with _busy_thread() if request.busy_thread else nullcontext():
            clock = Clock()
            stream = self._llm.stream(request.prompt, **options)
            for piece in stream:
                clock.tick(piece.token_ids)
        assert stream.reply
        return clock.timed(stream.reply.tokens_per_step)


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
