"""The one generation loop. Plain decoding is the case in which there are no drafts."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from pipeline.decoding.drafts import Drafter
from pipeline.decoding.phrases import Guess, Phrases
from pipeline.device.executor import Executor
from pipeline.engine.prefix_cache import PrefixCache
from pipeline.engine.runner import Runner
from pipeline.engine.scheduler import Scheduler, Step
from pipeline.engine.sequence import Sequence
from pipeline.errors import NumericalError
from pipeline.reply import Piece


class Engine:
    """For one thread at a time."""

    def __init__(
        self, executor: Executor, spare_cache_bytes: int, phrases: Callable[[], Phrases] | None
    ) -> None:
        """Without ``phrases``, nothing is drafted."""
        geometry = executor.graphs.geometry
        exact = executor.profile.batch_invariant and not geometry.has_experts
        self.executor = executor
        self.runner = Runner(executor, PrefixCache(spare_cache_bytes))
        self._scheduler = Scheduler(executor.shapes, geometry.rope_switch, follow_timings=exact)
        self._phrases = phrases
        self._drafter = Drafter(phrases) if phrases else None
        self._current: Sequence | None = None  # whose rows the cache holds
        self._drafting = False  # the drafter is following that sequence

    def advance(self, sequence: Sequence) -> list[Piece]:
        """Takes steps until one gives tokens: the next, and as many as were drafted correctly."""
        with self._forgetting_nan():
            while not (pieces := self._step(sequence)):
                pass
        return pieces

    def all_logits(self, token_ids: list[int]) -> np.ndarray:
        """Each token's logits, computed afresh."""
        runner, length, logits = self.runner, len(token_ids), None
        runner.reuse(token_ids, most=0)
        with self._forgetting_nan():
            while (start := len(runner.cache.tokens)) < length:
                step = self._scheduler.prefill(start, length)
                runner.run(step, token_ids[start : start + step.count], length, step.count)
                for row in range(step.count):
                    found = runner.logits(row)
                    logits = np.empty((length, len(found)), "f4") if logits is None else logits
                    logits[start + row] = found
                runner.commit(step.count, "prefill")
            assert logits is not None
            if not np.isfinite([logits.min(), logits.max()]).all():
                raise NumericalError
        return logits

    def prepare(self, length: int, wanted: Callable[[], bool]) -> None:
        """While ``wanted()``, loads for a turn after ``length`` tokens, or the cached ones."""
        self.executor.load(wanted, length or len(self.runner.cache.tokens))
        if self._phrases and wanted():
            self._phrases()

    def reset(self) -> None:
        self.runner.reset()
        self._drafter = Drafter(self._phrases) if self._phrases else None
        self._current = None

    def _step(self, sequence: Sequence) -> list[Piece]:
        began, runner = time.perf_counter(), self.runner
        sequence.check_cancel()
        step, drafts, decoding = self._schedule(sequence)

        known = sequence.token_ids[step.start : step.start + step.count]
        num_logits = 1 + len(drafts) if step.start + len(known) == len(sequence.token_ids) else 0
        called = time.perf_counter()
        runner.run(step, known + drafts, len(sequence.token_ids), num_logits)
        self._scheduler.record(step, time.perf_counter() - called)

        pieces = self._sample(sequence, len(known) - 1, drafts) if num_logits else []

        # A rejected draft is not kept, and the last token that was sampled has no rows yet.
        runner.commit(len(known) + max(len(pieces) - 1, 0), "decode" if decoding else "prefill")
        sequence.num_computed = len(runner.cache.tokens)
        if not decoding:
            sequence.report_progress()
        return sequence.end_step(pieces, time.perf_counter() - began)

    def _schedule(self, sequence: Sequence) -> tuple[Step, list[int], bool]:
        """The next call, the drafts that end it, and whether it decodes."""
        token_ids = sequence.token_ids
        if sequence is not self._current or not self.runner.holds(token_ids, sequence.num_computed):
            self._current, self._drafting = sequence, False
            # The last token always goes through the model, because its logits are wanted.
            sequence.resume(self.runner.reuse(token_ids, most=len(token_ids) - 1))
        elif sequence.has_started and sequence.num_computed == len(token_ids) - 1:
            guesses = self._guesses(sequence)
            step = self._scheduler.decode(sequence.num_computed, [chance for _, chance in guesses])
            return step, [token for token, _ in guesses[: step.count - 1]], True
        return self._scheduler.prefill(sequence.num_computed, len(token_ids)), [], False

    def _guesses(self, sequence: Sequence) -> list[Guess]:
        if self._drafter is None:
            return []
        room = self._scheduler.draft_room(sequence.num_computed, sequence.tokens_allowed)
        if forced := sequence.forced():
            return [(token, 1.0) for token in forced[:room]]
        if not self._drafting:  # only now, so that the first token does not wait
            self._drafter.start(sequence.token_ids)
            self._drafting = True
        return self._drafter.guesses(room)

    def _sample(self, sequence: Sequence, first_row: int, drafts: list[int]) -> list[Piece]:
        """A draft is accepted only if it is the token that would have been picked without it."""
        pieces = []
        for row, drafted in enumerate([*drafts, None], first_row):
            pieces.append(sequence.sample(self.runner.logits(row)))
            if self._drafter and self._drafting:
                self._drafter.append(sequence.token_ids[-1])
            if sequence.token_ids[-1] != drafted or sequence.has_ended:
                break
        return pieces

    @contextmanager
    def _forgetting_nan(self) -> Iterator[None]:
        try:
            yield
        except NumericalError:
            self.reset()
            raise
