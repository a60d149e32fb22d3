"""Lets threads share one engine. Whoever waits for a reply takes the next step for everyone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pipeline.engine.loop import Engine
from pipeline.engine.sequence import Sequence
from pipeline.errors import PipelineBusy, PipelineError


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._changed = threading.Condition()
        self._holder: int | None = None  # the thread whose turn it is
        self._waiting: dict[int, bool] = {}  # by thread: whether it has priority over steps
        self._awaited: set[Sequence] = set()  # by coroutines; a background thread steps for them

    def start(self, sequence: Sequence) -> None:
        self._open_engine().add(sequence)

    def step_in_background(self, sequence: Sequence) -> None:
        with self._changed:
            if not self._awaited:
                threading.Thread(target=self._step_for_coroutines, name="model").start()
            self._awaited.add(sequence)

    def step_until(self, done: Callable[[], bool]) -> None:
        while not done():
            with self._turn(unless=done) as has_turn:
                if has_turn:
                    self._open_engine().step()

    @contextmanager
    def between_steps(self) -> Iterator[Engine]:
        with self._turn(unless=None):
            engine = self._open_engine()
            engine.tidy()
            yield engine

    def nobody_waits(self) -> bool:
        return not self._waiting

    def close(self) -> None:
        if engine := self._engine:
            engine.router.close()  # first, since a step may be waiting for a compile
        if self._holder == threading.get_ident():  # in a callback or a signal's handler
            self._engine = None
        else:
            with self._turn(unless=None):
                self._engine = None

    def _step_for_coroutines(self) -> None:
        def is_over(sequence: Sequence) -> bool:
            """A stream that nobody awaits must not keep the program from exiting."""
            return sequence.is_finished or not (
                threading.main_thread().is_alive() or sequence.listeners
            )

        while True:
            with self._changed:
                self._awaited = {each for each in self._awaited if not is_over(each)}
                if not self._awaited:
                    return
            try:
                self.step_until(lambda: any(map(is_over, tuple(self._awaited))))
            except BaseException as error:
                for sequence in tuple(self._awaited):
                    sequence.fail(error)

    def _open_engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise PipelineError("This pipeline has been closed.")
        return engine

    @contextmanager
    def _turn(self, unless: Callable[[], bool] | None) -> Iterator[bool]:
        """Locks the engine and yields True, or yields False as soon as ``unless()`` holds.

        A caller without ``unless`` has priority over the threads that wait to take a step.
        """
        thread = threading.get_ident()
        if self._holder == thread:
            raise PipelineBusy("A progress callback cannot use the pipeline that calls it.")

        def may_go() -> bool:
            return self._holder is None and (unless is None or not any(self._waiting.values()))

        try:
            with self._changed:
                self._waiting[thread] = unless is None
                self._changed.wait_for(lambda: may_go() or bool(unless and unless()))
                self._waiting.pop(thread, None)
                if not (unless and unless()):
                    self._holder = thread
            yield self._holder == thread
        finally:
            with self._changed:
                had_priority, was_holder = self._waiting.pop(thread, False), self._holder == thread
                if was_holder:
                    self._holder = None
                if had_priority or was_holder:
                    self._changed.notify_all()
