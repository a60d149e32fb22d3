"""Which sequences hold a cache, and which wait for memory or for a shared prefix."""

from collections import deque
from collections.abc import Callable
from itertools import count

from pipeline.device.kv_cache import shared_length
from pipeline.engine.cache_pool import CachePool
from pipeline.engine.prompt_scores import RecentScores
from pipeline.engine.sequence import Sequence

_WORTH_WAITING = 8  # the fewest prefix tokens for which a sequence waits for another's prefill


class Admission:
    """A sequence that is set aside (preempted) loses only its cache, and recomputes it later."""

    def __init__(self, caches: CachePool, rope_step: Callable[[int], int]) -> None:
        self._caches, self._rope_step = caches, rope_step
        self._arriving: deque[Sequence] = deque()
        self._sequences: dict[Sequence, None] = {}  # an ordered set, least recently served first
        self._arrivals = count()
        self._scores = RecentScores()

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. Any thread may call this."""
        self._arriving.append(sequence)

    def ready(self) -> list[Sequence]:
        """Admits new sequences. Returns the wanted ones that have a cache for their next call."""
        while self._arriving:
            sequence = self._arriving.popleft()
            sequence.arrival, self._sequences[sequence] = next(self._arrivals), None
        for sequence in self._sequences:
            sequence.check_cancel()
            sequence.urgency = len(sequence.token_ids)
        self._release_finished()
        by_age = sorted(
            (each for each in self.wanted() if not each.has_ended),
            key=lambda sequence: sequence.arrival,
        )
        for sequence in by_age:
            length = len(sequence.token_ids)
            if sequence.cache and sequence.cache.rope_step != self._rope_step(length):
                self._set_aside(sequence)
            if sequence.cache is None and self._follows_another(sequence, by_age):
                continue
            if not self.make_room(length, sequence):
                break  # all that came later have been set aside, and wait behind it
            if sequence.cache is None:
                self._start(sequence)
        return [sequence for sequence in self.wanted() if sequence.cache]

    def wanted(self) -> list[Sequence]:
        return [sequence for sequence in self._sequences if sequence.is_wanted]

    def make_room(self, slots: int, sequence: Sequence | None = None) -> bool:
        """Sets aside sequences that nobody reads, and then those that came later than this one."""
        while not self._caches.reserve(slots, sequence.cache if sequence else None):
            holders = [each for each in self._sequences if each.cache]
            victim = max(holders, key=lambda each: (not each.is_wanted, each.arrival))
            if sequence and victim.is_wanted and victim.arrival < sequence.arrival:
                return False
            self._set_aside(victim)
        return True

    def move_to_back(self, sequence: Sequence) -> None:
        self._sequences[sequence] = self._sequences.pop(sequence)

    def sweep(self) -> None:
        """Releases the caches of finished sequences, and trims the pool if none waits for one."""
        self._release_finished()
        if all(each.cache for each in self.wanted()):
            self._caches.trim()

    def reset(self) -> None:
        self._scores.clear()
        for sequence in self._sequences:
            self._set_aside(sequence)

    def _start(self, sequence: Sequence) -> None:
        tokens = sequence.token_ids
        most = len(tokens) - 1  # the last token always goes through the model, for its logits
        if (scores := sequence.prompt_scores) and scores.wanted:
            self._scores.fill(scores, self._rope_step(len(tokens)))
            most = scores.wanted.start
        try:
            sequence.resume(self._caches.acquire(tokens, most))
        except Exception as error:
            sequence.fail(error)

    def _follows_another(self, sequence: Sequence, others: list[Sequence]) -> bool:
        """Whether it should wait for a prefix that another sequence is still computing."""
        tokens, rope_step = sequence.token_ids[:-1], self._rope_step(len(sequence.token_ids))
        leaders = [o for o in others if o.cache and o.prefills and o.cache.rope_step == rope_step]
        shares = [(shared_length(tokens, other.token_ids), other) for other in leaders]
        coming = [(shared, other) for shared, other in shares if shared > other.num_computed]
        shared, leader = max(coming, key=lambda pair: pair[0], default=(0, None))
        least = 1 if sequence.follows else _WORTH_WAITING
        sequence.follows = leader is not None and (
            shared - self._caches.reusable(sequence.token_ids) >= least
        )
        if leader and sequence.follows:  # it is now as urgent as the one that waits for it
            leader.urgency = min(leader.urgency, len(sequence.token_ids))
            leader.held_cache.want_checkpoints([shared])
        return sequence.follows

    def _release_finished(self) -> None:
        finished = [sequence for sequence in self._sequences if sequence.is_finished]
        for sequence in finished:
            self._set_aside(sequence, is_latest=sequence.reply is not None)
            del self._sequences[sequence]

    def _set_aside(self, sequence: Sequence, is_latest: bool = False) -> None:
        if (cache := sequence.cache) is not None:
            sequence.cache = sequence.drafter = None
            self._caches.release(cache, is_latest)
