"""The one generation loop. A single reply is its simplest case, and so is one without drafts."""

import time
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.device.callbacks import signals_deferred
from pipeline.device.executor import Call, Executor, Part
from pipeline.device.kv_cache import Neighbours, Snapshot
from pipeline.device.routing import Route, Router
from pipeline.drafting.drafter import Draft, Drafter, Sources
from pipeline.engine.admission import Admission
from pipeline.engine.cache_pool import CachePool
from pipeline.engine.copies import record_copy
from pipeline.engine.costs import Costs
from pipeline.engine.scheduler import Demand, Scheduler
from pipeline.engine.sequence import Sequence
from pipeline.errors import NumericalError
from pipeline.graph.retro import MOST_SEQUENCES
from pipeline.retrieval.passages import Retriever

_LIKELY = 0.15  # a draft with at least this chance gets its logits before it has been accepted


@dataclass(eq=False)
class _Share:
    """A sequence's rows in a call."""

    sequence: Sequence
    executor: Executor
    prefills: bool
    part: Part
    first_row: int
    samples: bool  # the part reaches the sequence's last token, so the next one is picked
    drafts: dict[int, Draft]  # by row. They end the part: first the chain, then the alternatives.
    kept: list[int] = field(default_factory=list)  # the rows of those that were right

    @property
    def known(self) -> int:
        return len(self.part.token_ids) - len(self.drafts)

    @property
    def row(self) -> int:
        """The one whose logits give the next token."""
        return self.kept[-1] if self.kept else self.first_row + self.known - 1

    def likely_rows(self, least: float) -> list[int]:
        """``row``, and those of the drafts whose chance from here on is at least ``least``."""
        least *= self.drafts[self.row].chance if self.kept else 1
        return [self.row, *(row for row, draft in self._open() if draft.chance >= least)]

    def sample(self, logits: np.ndarray) -> bool:
        """Picks a token. Returns whether it matched a draft, whose row gives the next logits."""
        try:
            tokens = self.sequence.sample(logits)
        except Exception as error:
            self.sequence.fail(error)
            return False
        if self.sequence.has_ended:
            return False
        depth = len(self.kept)
        right = [row for row, d in self._open() if (d.depth, [d.token]) == (depth, tokens)]
        self.kept += right
        return bool(right)

    def _open(self) -> list[tuple[int, Draft]]:
        """The drafts that may yet be kept."""
        if self.kept and self.drafts[self.row].is_alternative:
            return []
        return [(row, d) for row, d in self.drafts.items() if d.depth >= len(self.kept)]


class Engine:
    """Any thread may ``add``. All else is for one thread at a time."""

    def __init__(
        self,
        router: Router,
        spare_cache_bytes: int,
        sources: Sources | None,
        retriever: Retriever | None = None,
    ) -> None:
        """Without ``sources``, nothing is drafted."""
        self.retriever = retriever
        self.router, self.executor = router, router.executor
        self.caches = CachePool(router, spare_cache_bytes)
        self._admission = Admission(self.caches, self.executor.graphs.geometry.rope_step)
        self.add = self._admission.add
        # Timings may choose the row count only if every row count gives the same bits.
        self._follows_timings = self.executor.profile.batch_invariant
        self._schedulers: WeakKeyDictionary[Executor, Scheduler] = WeakKeyDictionary()
        self.sources = sources
        self._last_drafter: Drafter | None = None  # reused, as it has indexed the chat so far

    def step(self) -> None:
        """One call to the model. A failure ends only the sequences that it belongs to."""
        began = time.perf_counter()
        # Ctrl-C in this thread must not leave a cache, or another's reply, half-way changed.
        with signals_deferred():
            ready = self._admission.ready()
            wanted = self._admission.wanted()
        batch, route = self._batch(ready) if ready else ([], None)
        with signals_deferred():
            shares, rows = self._schedule(batch, route) if route else ([], 0)
        shares = shares if shares and self._run(shares, rows) else []
        with signals_deferred():
            for share in shares:
                self._score(share)
            self._sample([share for share in shares if share.samples and not share.sequence.error])
            for share in shares:
                self._commit(share)
            seconds = time.perf_counter() - began
            for sequence in wanted:
                sequence.end_step(seconds)
            self._admission.sweep()

    def all_logits(self, token_ids: list[int]) -> np.ndarray:
        """Each token's logits, computed afresh."""
        length, logits = len(token_ids), None
        cache = None
        try:
            with signals_deferred():
                self._admission.make_room(length)
                cache = self.caches.acquire(token_ids, most=0)
                cache.prompt_length = length
            while (start := len(cache.tokens)) < length:
                if not (route := self.router.routes([range(start, length)])[0]):
                    continue
                executor, demand = route.executor, Demand(start, length - start)
                step = self._scheduler(executor).schedule([demand], route.limit)
                chunk = token_ids[start : start + step.counts[0]]
                with signals_deferred():
                    cache = self.caches.fitted(cache, start + len(chunk), route.owner)
                part = Part(
                    cache, chunk, len(chunk), (), self._neighbours(token_ids, start, len(chunk))
                )
                executor.run(Call([part], step.rows, length))
                for row, found in enumerate(executor.logits(range(len(chunk)))):
                    logits = np.empty((length, len(found)), "f4") if logits is None else logits
                    logits[start + row] = found
                with signals_deferred():
                    executor.commit(cache, 0, chunk)
                record_copy(cache, "prefill", start)
        finally:
            if cache is not None:
                self.caches.release(cache)
        assert logits is not None
        if not np.isfinite([logits.min(), logits.max()]).all():
            raise NumericalError
        return logits

    def prepare(self, length: int, wanted: Callable[[], bool]) -> None:
        """While ``wanted()``, loads the models for a turn after ``length`` or the cached tokens."""
        start = length or len(self.caches.latest.tokens)
        self.router.load(wanted, start)
        if sources := self.sources:
            predictor, scheduler = sources.predictor, self._scheduler(self.executor)
            if predictor and self._guess_pays(scheduler, start, 1, [], 1, predictor.usual_chance):
                sources.load(wanted)
            elif wanted():
                sources.phrases()

    @signals_deferred()
    def adopt(self, saved: Snapshot) -> None:
        self._admission.make_room(len(saved.tokens))
        self.caches.adopt(saved)

    @signals_deferred()
    def tidy(self) -> None:
        """Takes back the caches of sequences that their readers have dropped."""
        self._admission.sweep()

    def reset(self) -> None:
        self._admission.reset()
        self.caches.reset()
        self.router.clear()
        self._last_drafter = None

    def _scheduler(self, executor: Executor) -> Scheduler:
        if executor not in self._schedulers:
            shapes, switches = executor.shapes, executor.graphs.geometry.rope_switches
            self._schedulers[executor] = Scheduler(shapes, switches, Costs(shapes))
        return self._schedulers[executor]

    def _run(self, shares: list[_Share], rows: int) -> bool:
        """Makes the call and records its time. Returns False if it failed."""
        sequences, executor = [share.sequence for share in shares], shares[0].executor
        began = time.perf_counter()
        try:
            executor.run(Call([s.part for s in shares], rows, len(sequences[0].token_ids)))
        except Exception as error:
            _fail_or_retry_alone(sequences, error)
            return False
        if self._follows_timings:
            timed = zip(shares, executor.attention_seconds, strict=True)
            parts = [(len(s.part.cache.tokens), len(s.part.token_ids), spent) for s, spent in timed]
            self._scheduler(executor).costs.record(rows, time.perf_counter() - began, parts)
        return True

    def _batch(self, ready: list[Sequence]) -> tuple[list[Sequence], Route | None]:
        """The sequences that can share a call with the one served longest ago, and its route."""
        if alone := next((sequence for sequence in ready if sequence.runs_alone), None):
            alone.runs_alone, ready = False, [alone]
        try:
            routes = self.router.routes([range(s.num_computed, len(s.token_ids)) for s in ready])
        except Exception as error:  # the CPU cannot take over
            _fail_or_retry_alone(ready, error)
            return [], None
        routed = [(sequence, own) for sequence, own in zip(ready, routes, strict=True) if own]
        if not routed:
            return [], None
        first, route, batch = routed[0][0].held_cache, routed[0][1], []
        free = route.limit
        for sequence, own in routed:
            cache = sequence.held_cache
            fits = cache.rope_step == first.rope_step and len(cache.tokens) <= free
            if fits and own.executor is route.executor:
                batch.append(sequence)
                free -= len(cache.tokens) if route.executor.shapes.shares_window else 0
        if route.executor.graphs.geometry.retro is not None:  # inline cross-attention
            del batch[MOST_SEQUENCES:]
        return batch, route

    def _schedule(self, batch: list[Sequence], route: Route) -> tuple[list[_Share], int]:
        try:
            return self._shares(batch, route)
        except Exception as error:  # from a grammar, or out of memory
            _fail_or_retry_alone(batch, error)
            return [], 0

    def _shares(self, batch: list[Sequence], route: Route) -> tuple[list[_Share], int]:
        scheduler = self._scheduler(route.executor)
        drafts = [self._drafts(scheduler, each, batch) if each.decodes else [] for each in batch]
        demands = [
            Demand(
                each.num_computed,
                len(each.token_ids) - each.num_computed,
                each.decodes,
                [draft.chance for draft in drafted],
                each.arrival,
                each.urgency - each.num_computed,
            )
            for each, drafted in zip(batch, drafts, strict=True)
        ]
        step, shares, row = scheduler.schedule(demands, route.limit), [], 0
        for sequence, demand, drafted, count in zip(
            batch, demands, drafts, step.counts, strict=True
        ):
            if count or not demand.decodes:
                self._admission.move_to_back(sequence)
            if count:
                known = sequence.token_ids[demand.start : demand.start + count]
                taken = sorted(drafted[: count - len(known)], key=lambda d: d.is_alternative)
                end = demand.start + count
                sequence.cache = self.caches.fitted(sequence.held_cache, end, route.owner)
                samples, unscored = count >= demand.known, sequence.unscored(count)
                num_logits = count - unscored.start if unscored else samples * (1 + len(taken))
                replaces = [len(known) + d.depth for d in taken if d.is_alternative]
                found = self._neighbours(sequence.token_ids, demand.start, len(known))
                part = Part(
                    sequence.cache, known + [d.token for d in taken], num_logits, replaces, found
                )
                by_row = dict(enumerate(taken, row + len(known)))
                shares.append(
                    _Share(sequence, route.executor, sequence.prefills, part, row, samples, by_row)
                )
                row += count
        return shares, step.rows

    def _neighbours(self, token_ids: list[int], start: int, count: int) -> list[Neighbours]:
        """Of each chunk that ends within ``count`` tokens from ``start``."""
        if not (self.retriever and (retro := self.executor.retro)):
            return []
        return [
            self.retriever.find(token_ids[n - retro.chunk : n]) for n in retro.ends(start, count)
        ]

    def _drafts(
        self, scheduler: Scheduler, sequence: Sequence, batch: list[Sequence]
    ) -> list[Draft]:
        if (sources := self.sources) is None:
            return []
        start = sequence.num_computed
        room = scheduler.draft_room(start, sequence.tokens_allowed)
        if retro := self.executor.retro:  # no draft ends a chunk, so nothing is retrieved in vain
            room = min(room, retro.chunk - 1 - (start + 1) % retro.chunk)
        if forced := sequence.forced():
            return [Draft(token, 1.0, depth) for depth, token in enumerate(forced[:room])]
        if not scheduler.has_spare_rows(len(batch)):
            return []
        if self.executor.taps and not sequence.features:  # an NPU prefill gives no features
            return []
        if sequence.drafter is None:  # only now, so that the first token does not wait
            sequence.drafter, self._last_drafter = self._last_drafter or Drafter(sources), None
            sequence.drafter.start(sequence.token_ids)
        if not all(each.decodes for each in batch):  # a prompt needs the rows and the time
            return sequence.drafts(room, pays=lambda *_: False)
        return sequence.drafts(room, partial(self._guess_pays, scheduler, start, len(batch)))

    def _guess_pays(
        self,
        scheduler: Scheduler,
        start: int,
        sequences: int,
        chances: abc.Sequence[float],
        reach: float,
        usual: float,
    ) -> bool:
        if not (self.sources and self.sources.predictor):
            return False
        estimate = self.sources.predictor.cost * scheduler.costs.layers(1)
        cost = (scheduler.costs.are_timed and self.sources.guess_seconds) or estimate
        return scheduler.guess_pays(start, sequences, cost, chances, reach, usual)

    def _score(self, share: _Share) -> None:
        unscored = share.sequence.unscored(share.known)
        try:
            for logits in share.executor.logits([share.first_row + at for at in unscored]):
                share.sequence.score(logits)
        except Exception as error:
            share.sequence.fail(error)

    def _sample(self, shares: list[_Share]) -> None:
        while shares:
            executor = shares[0].executor
            # Spare rows of the output head cost far less than a second call, so fill them.
            least = _LIKELY if len(shares) < executor.shapes.head_rows[-1] else inf
            wanted = [(share, row) for share in shares for row in share.likely_rows(least)]
            going_on = list(shares)
            try:
                found = executor.logits([row for _, row in wanted])
                for (share, row), logits in zip(wanted, found, strict=True):
                    if share in going_on and row == share.row and not share.sample(logits):
                        going_on.remove(share)
            except Exception as error:  # the device has failed in the output head
                for share in going_on:
                    share.sequence.fail(error)
                return
            shares = going_on

    def _commit(self, share: _Share) -> None:
        """A rejected draft is not kept, and the last token that was sampled has no rows yet."""
        sequence, cache, first = share.sequence, share.part.cache, share.first_row
        start = len(cache.tokens)
        alternatives = [row for row in share.kept if share.drafts[row].is_alternative]
        chain = share.known + len(share.kept) - len(alternatives)
        for row, count in [(first, chain), *((row, 1) for row in alternatives)]:
            share.executor.commit(cache, row, share.part.token_ids[row - first :][:count])
            if share.executor.taps:
                sequence.features.extend(share.executor.features(slice(row, row + count)))
            else:
                sequence.features.clear()
        record_copy(cache, "prefill" if share.prefills else "decode", start)
        if share.prefills:
            sequence.report_progress()
        if sequence.has_ended and sequence.drafter:
            self._last_drafter, sequence.drafter = sequence.drafter, None


def _fail_or_retry_alone(sequences: list[Sequence], error: Exception) -> None:
    """Fails a lone sequence. Several are each retried alone, to find which caused the error."""
    for sequence in sequences:
        sequence.runs_alone = True
    if len(sequences) == 1:
        sequences[0].fail(error)
