"""The one generation loop. Plain decoding is the case in which there are no drafts."""

import time
from collections.abc import Iterable
from itertools import accumulate
from operator import mul
from threading import Event

import numpy as np

from pipeline.decoding.drafts import Drafter
from pipeline.decoding.phrases import Guess
from pipeline.decoding.request import Request
from pipeline.errors import Cancelled, NumericalError
from pipeline.reply import Piece, Reply
from pipeline.runtime.runner import Progress, Runner

_LONGEST_DRAFT = 31


class Generation:
    """One reply in the making. Between steps it relies on nothing that another reply may change."""

    def __init__(self, request: Request, progress: Progress | None, cancel: Event | None) -> None:
        self._request = request
        self._on_progress = progress
        self._cancel = cancel
        self._context = list(request.prompt_ids)
        self._cached_tokens = 0
        self._drafter: Drafter | None = None  # set while it is following this reply
        self._seconds: list[float] = []  # of each step
        self.reply: Reply | None = None

    def step(self, runner: Runner, drafter: Drafter | None) -> list[Piece]:
        """Adds one token, and as many more as were drafted correctly."""
        began = time.perf_counter()
        self._check_cancel()
        context, sampler, writer = self._context, self._request.sampler, self._request.writer
        allowed = self._tokens_allowed(runner.shapes.max_context)
        draft: list[int] = []
        outputs: Iterable[np.ndarray]
        if self._seconds and runner.holds(context):
            costs = runner.decode_costs()
            room = min(allowed - 1, runner.draft_room(), max(costs) - 1, _LONGEST_DRAFT)
            guesses = self._guesses(drafter, room) if drafter else []
            rows = _best_rows(guesses, costs)
            draft = [token for token, _ in guesses[: rows - 1]]
            outputs = runner.decode([context[-1], *draft], rows)
        else:
            self._drafter = None
            cached = runner.reuse(context, allowed - 1)
            self._cached_tokens = self._cached_tokens if self._seconds else cached
            outputs = [runner.prefill(context, self._progress, allowed - 1)]

        pieces = []
        for logits, drafted in zip(outputs, [*draft, None], strict=False):
            try:
                token = sampler.pick(logits)
            except NumericalError:
                runner.reset()
                raise
            context.append(token)
            if self._drafter:
                self._drafter.append(token)
            pieces.append(writer.push(token, logits))
            if token != drafted or sampler.finished or writer.stopped:
                break
        self._seconds.append(time.perf_counter() - began)
        if sampler.finished or writer.stopped or len(pieces) == allowed:
            if (held_back := writer.finish()) != Piece():
                pieces.append(held_back)
            self.reply = self._finished_reply()
        return pieces

    def _tokens_allowed(self, max_context: int) -> int:
        # The last token of a reply never goes through the model, so it needs no slot.
        end = max_context + 1
        if limit := self._request.options.max_new_tokens:
            end = min(end, len(self._request.prompt_ids) + limit)
        return end - len(self._context)

    def _guesses(self, drafter: Drafter, room: int) -> list[Guess]:
        if forced := self._request.sampler.forced():
            return [(token, 1.0) for token in forced[:room]]
        if self._drafter is not drafter:  # only now, so that the first token does not wait
            drafter.start(self._context)
            self._drafter = drafter
        return drafter.guesses(room)

    def _progress(self, done: int, total: int) -> None:
        if self._on_progress:
            self._on_progress(done, total)
        self._check_cancel()

    def _check_cancel(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise Cancelled("The reply was cancelled.")

    def _finished_reply(self) -> Reply:
        request, writer = self._request, self._request.writer
        token_ids = self._context[len(request.prompt_ids) :]
        first, *later = self._seconds
        return Reply(
            text=writer.text,
            token_ids=token_ids,
            finish_reason="stop" if request.sampler.finished or writer.stopped else "length",
            prompt_tokens=len(request.prompt_ids),
            cached_tokens=self._cached_tokens,
            first_token_seconds=first,
            tokens_per_second=(len(token_ids) - 1) / sum(later) if later else 0.0,
            steps=len(later),
            reasoning=writer.reasoning,
            tool_calls=writer.tool_calls,
            logprobs=writer.logprobs,
        )


def _best_rows(guesses: list[Guess], costs: dict[int, float]) -> int:
    """The model that is expected to give the most tokens for its time."""
    survival = list(accumulate((chance for _, chance in guesses), mul))
    return max(costs, key=lambda rows: (1 + sum(survival[: rows - 1])) / costs[rows])
