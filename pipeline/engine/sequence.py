"""One reply in the making: its tokens so far, and all that picks and writes the next."""

from collections.abc import Callable
from threading import Event

import numpy as np

from pipeline.decoding.request import Request
from pipeline.errors import Cancelled
from pipeline.reply import Piece, Reply

Progress = Callable[[int, int], None]


class Sequence:
    """Between steps it relies on nothing that another reply may change."""

    def __init__(
        self, request: Request, max_context: int, progress: Progress | None, cancel: Event | None
    ) -> None:
        self._request = request
        self._on_progress = progress
        self._cancel = cancel
        self.token_ids = list(request.prompt_ids)
        # The last token of a reply never goes through the model, so it needs no slot.
        self._end = max_context + 1
        if limit := request.options.max_new_tokens:
            self._end = min(self._end, len(request.prompt_ids) + limit)
        self.num_computed = 0  # tokens that had their rows in the cache after its last step
        self._prefill = range(0)  # the positions that the current prefill computes
        self._cached_tokens = 0
        self._seconds = [0.0]  # until each step that gave tokens; the last is still running
        self.reply: Reply | None = None

    @property
    def has_started(self) -> bool:
        """Whether the reply has its first token."""
        return len(self.token_ids) > len(self._request.prompt_ids)

    @property
    def tokens_allowed(self) -> int:
        return self._end - len(self.token_ids)

    @property
    def has_ended(self) -> bool:
        return self._has_stopped or not self.tokens_allowed

    def forced(self) -> list[int]:
        """The next tokens, as far as a grammar leaves no choice."""
        return self._request.sampler.forced()

    def resume(self, num_reused: int) -> None:
        """Notes how many tokens the cache has rows for, as a prefill begins."""
        self.num_computed, self._prefill = num_reused, range(num_reused, len(self.token_ids))
        if not self.has_started:
            self._cached_tokens = num_reused
        self.report_progress()

    def report_progress(self) -> None:
        if self._on_progress:
            self._on_progress(self.num_computed - self._prefill.start, len(self._prefill))
        self.check_cancel()

    def check_cancel(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise Cancelled("The reply was cancelled.")

    def sample(self, logits: np.ndarray) -> Piece:
        token = self._request.sampler.pick(logits)
        self.token_ids.append(token)
        return self._request.writer.push(token, logits)

    def end_step(self, pieces: list[Piece], seconds: float) -> list[Piece]:
        """Returns the step's pieces, and at the end of the reply whatever was held back."""
        self._seconds[-1] += seconds
        if not self.has_ended:
            self._seconds += [0.0] * bool(pieces)
            return pieces
        held_back = self._request.writer.finish()
        self.reply = self._finished_reply()
        return pieces if held_back == Piece() else [*pieces, held_back]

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
        )
