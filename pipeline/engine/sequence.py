"""One reply in the making: its tokens so far, and all that picks and writes the next."""

from collections import deque
from collections.abc import Callable
from itertools import chain
from threading import Event

import numpy as np

from pipeline.decoding.request import Request
from pipeline.device.kv_cache import KVCache
from pipeline.device.recurrent_state import likely_partings
from pipeline.drafting.drafter import Draft, Drafter, Pays
from pipeline.engine.prompt_scores import PromptScores
from pipeline.errors import Cancelled
from pipeline.reply import Passage, Piece, Reply
from pipeline.retrieval.passages import Retriever

Progress = Callable[[int, int], None]

# While other sequences take steps, a stream whose reader has paused goes on for this many tokens.
_READ_AHEAD = 8
_FEATURE_ROWS = 128  # the most that a draft head catches up on


class Sequence:
    """The engine writes it. Its reader, in any thread, takes ``unread`` and may ``close`` it."""

    def __init__(
        self,
        request: Request,
        max_context: int,
        speculate: bool,
        progress: Progress | None,
        cancel: Event | None,
        retriever: Retriever | None = None,
    ) -> None:
        self._retriever = retriever
        self._last_choice = 0  # the position of the last token that no grammar has forced
        options = request.options
        self._only_reads = options.max_new_tokens == 0
        needs_logits = (options.logprobs, options.prompt_logprobs) != (None, None)
        self._skips_forced = speculate and not (needs_logits or self._only_reads)
        self._request = request
        self._on_progress = progress
        self._cancel = cancel
        self.token_ids = list(request.prompt_ids)
        # The last token of a reply never goes through the model, so it needs no slot.
        self._end = max_context + 1
        if options.max_new_tokens is not None:
            # A reply of no tokens ends where its first would be picked.
            self._end = min(self._end, len(request.prompt_ids) + max(options.max_new_tokens, 1))
        self.prompt_scores = None
        if options.prompt_logprobs is not None:
            self.prompt_scores = PromptScores(request.prompt_ids, options.prompt_logprobs)
        self._prefill = range(0)  # the positions that the current prefill computes
        self._cached_tokens = 0
        self._seconds = [0.0]  # the wait for each step that gave tokens; the last still grows
        self._new_pieces: list[Piece] = []
        self._closed = False

        self.arrival = 0
        self.cache: KVCache | None = None
        self.drafter: Drafter | None = None
        # What a draft head reads of the model, for the last of the cached tokens.
        self.features: deque[np.ndarray] = deque(maxlen=_FEATURE_ROWS)
        self.urgency = 0  # its length, or that of a shorter one that waits for its prefix
        self.follows = False  # it waits for a prefix that another sequence is computing
        self.runs_alone = False  # in its next call, because one that it shared has failed

        self.waits_for_reader = False
        self.listeners: set[Callable[[], None]] = set()  # called by the thread that steps
        self.unread: deque[Piece] = deque()
        self.reply: Reply | None = None
        self.error: BaseException | None = None
        # If forced tokens filled the reply, the model would never run and cache the prompt.
        if self._skips_forced and len(self.forced()) < self.tokens_allowed:
            self._take_forced()

    @property
    def is_finished(self) -> bool:
        return self._closed or self.reply is not None or self.error is not None

    @property
    def is_wanted(self) -> bool:
        is_ahead = self.waits_for_reader and len(self.unread) >= _READ_AHEAD
        return not (self.is_finished or is_ahead)

    @property
    def held_cache(self) -> KVCache:
        assert self.cache is not None
        return self.cache

    @property
    def num_computed(self) -> int:
        return len(self.held_cache.tokens)

    @property
    def prefills(self) -> bool:
        return self.num_computed < self._prefill.stop

    @property
    def decodes(self) -> bool:
        return not self.prefills and self.num_computed == len(self.token_ids) - 1

    @property
    def tokens_allowed(self) -> int:
        return self._end - len(self.token_ids)

    @property
    def has_ended(self) -> bool:
        return self._has_stopped or not self.tokens_allowed

    def close(self) -> None:
        self._closed = True

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.tell()

    def forced(self) -> list[int]:
        """The next tokens, as far as a grammar leaves no choice."""
        return self._request.sampler.forced()

    def drafts(self, room: int, pays: Pays) -> list[Draft]:
        assert self.drafter
        sampler = self._request.sampler
        return self.drafter.drafts(self.token_ids, self.features, sampler, room, pays)

    def resume(self, cache: KVCache) -> None:
        """Begins a prefill, of the tokens that ``cache`` lacks."""
        self.cache, cache.prompt_length = cache, len(self._request.prompt_ids)
        self._prefill = range(len(cache.tokens), len(self.token_ids))
        if cache.recurrent:
            prompt, end_ids = self._request.prompt_ids, self._request.end_ids
            cache.want_checkpoints(likely_partings(prompt, len(cache.tokens), end_ids))
        self.features.clear()
        if len(self._seconds) == 1:
            self._cached_tokens = min(len(cache.tokens), cache.prompt_length - 1)
        self.report_progress()

    def report_progress(self) -> None:
        try:
            if self._on_progress:
                self._on_progress(self.num_computed - self._prefill.start, len(self._prefill))
        except BaseException as error:  # it may be on another request's thread
            self.fail(error)
        self.check_cancel()

    def check_cancel(self) -> None:
        if self._cancel is not None and self._cancel.is_set() and not self.is_finished:
            self.fail(Cancelled("The reply was cancelled."))

    def sample(self, logits: np.ndarray) -> list[int]:
        """The next token, and any after it that need no logits."""
        start = len(self.token_ids)
        if self.prompt_scores and start == len(self._request.prompt_ids):
            self._new_pieces.append(Piece(prompt_logprobs=tuple(self.prompt_scores.entries)))
        if self._only_reads:
            self._end = start
        else:
            if self._retriever and not self.forced():
                self._last_choice = start
            self._append(self._request.sampler.pick(logits), logits)
            self._take_forced()
        return self.token_ids[start:]

    def unscored(self, count: int) -> range:
        """Of the next ``count`` tokens to compute, those whose logits score the prompt."""
        wanted = self.prompt_scores.wanted if self.prompt_scores else range(0)
        start = self.num_computed
        return range(max(wanted.start - start, 0), min(wanted.stop - start, count))

    def score(self, logits: np.ndarray) -> None:
        assert self.prompt_scores and self._request.measure_prompt
        self.prompt_scores.add(self._request.measure_prompt, logits)

    def end_step(self, seconds: float) -> None:
        """Hands over the step's pieces, and at the end of the reply whatever was held back."""
        self._seconds[-1] += seconds
        if not (self._new_pieces or self.has_ended) or self.is_finished:
            return
        if not self.has_ended and (self.cache is None or self.prefills):
            return  # forced tokens, which are shown with the first that the model chooses
        self.unread += self._new_pieces
        self._new_pieces = []
        if self.has_ended:
            if (held_back := self._request.writer.finish()) != Piece():
                self.unread.append(held_back)
            self.reply = self._finished_reply()
        else:
            self._seconds.append(0.0)
        self.tell()

    def _take_forced(self) -> None:
        """Appends the tokens that a grammar forces. The model reads them later, like a prompt."""
        while self._skips_forced and not self.has_ended and self.forced():
            self._append(self._request.sampler.pick_forced(), None)

    def _append(self, token: int, logits: np.ndarray | None) -> None:
        self.token_ids.append(token)
        self._new_pieces.append(self._request.writer.push(token, logits))
        if self.drafter:
            self.drafter.append(token)

    def tell(self) -> None:
        for listener in tuple(self.listeners):
            listener()

    @property
    def _has_stopped(self) -> bool:
        return self._request.sampler.finished or self._request.writer.stopped

    def _finished_reply(self) -> Reply:
        request, writer = self._request, self._request.writer
        token_ids = self.token_ids[len(request.prompt_ids) :]
        first, *later = self._seconds
        return Reply(
            text=writer.text,
            token_ids=token_ids,
            finish_reason="stop" if self._has_stopped else "length",
            prompt_tokens=len(request.prompt_ids),
            cached_tokens=self._cached_tokens,
            first_token_seconds=first,
            tokens_per_second=(len(token_ids) - 1) / sum(later) if later else 0.0,
            steps=len(later),
            reasoning=writer.reasoning,
            tool_calls=writer.tool_calls,
            logprobs=writer.logprobs,
            prompt_logprobs=tuple(self.prompt_scores.entries) if self.prompt_scores else (),
            reasoning_tokens=writer.reasoning_tokens,
            passages=self._passages(),
        )

    def _passages(self) -> tuple[Passage, ...]:
        """The passages retrieved for the prompt's last whole chunk, and for every later one."""
        if not (self._retriever and self.cache):
            return ()
        tokens, length = self.cache.retro[: self._last_choice], len(self._request.prompt_ids)
        before = next((each for each in reversed(tokens[:length]) if each.neighbours), None)
        read = (
            each.neighbours.ids for each in [before, *tokens[length:]] if each and each.neighbours
        )
        return tuple(map(self._retriever.describe, dict.fromkeys(chain.from_iterable(read))))
