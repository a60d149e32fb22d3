"""What every engine is asked, and how its answer is timed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Request:
    prompt: list[Any]  # token ids; our engine also takes chat messages
    new_tokens: int
    seed: int | None = None  # None is greedy
    ignore_eos: bool = False
    continues: bool = False  # the engine keeps its cache, as in a later turn of a chat
    at_random: bool = False  # every token is about as likely; only for our engine
    busy_thread: bool = False  # only for our engine
    other_replies: int = 0  # that are under way meanwhile; only for our engine


@dataclass(frozen=True)
class Batch:
    """Greedy requests. Without a schema, each runs to its limit."""

    prompts: list[list[int]]
    new_tokens: list[int]
    at_once: int
    schema: dict[str, Any] | None = None


class Timed(TypedDict):
    token_ids: list[int]
    seconds: list[float]  # the wait for each token, by the wall clock
    tokens_per_step: float  # after the first token


class Clock:
    """Made once an engine has cleared its cache, just before it is given the prompt."""

    def __init__(self) -> None:
        self._token_ids: list[int] = []
        self._seconds: list[float] = []
        self._ticks = 0
        self._last = time.perf_counter()

    def tick(self, token_ids: Sequence[int]) -> None:
        if token_ids:
            now = time.perf_counter()
            self._token_ids += token_ids
            self._seconds += [now - self._last] + [0.0] * (len(token_ids) - 1)
            self._ticks += 1
            self._last = now

    def skip(self) -> None:
        """Leaves out the time since the last tick."""
        self._last = time.perf_counter()

    def timed(self, tokens_per_step: float | None = None) -> Timed:
        """By default each tick counts as one call of the model."""
        if tokens_per_step is None:
            steps = self._ticks - 1
            tokens_per_step = (len(self._token_ids) - 1) / steps if steps else 1.0
        return Timed(
            token_ids=self._token_ids, seconds=self._seconds, tokens_per_step=tokens_per_step
        )


def speeds(reply: Timed, weight_bytes: int, least_tokens: int = 2) -> dict[str, float]:
    """A reply of under ``least_tokens`` is too short to give a decode speed."""
    first, *later = reply["seconds"]
    figures = {"first_token_ms": 1000 * first}
    if any(later) and len(reply["token_ids"]) >= least_tokens:
        seconds = sum(later) / len(later)
        figures |= {
            "token_ms": 1000 * seconds,
            "tokens_per_step": reply["tokens_per_step"],
            "gb_per_second": weight_bytes / reply["tokens_per_step"] / seconds / 1e9,
            "reply_tokens": len(reply["token_ids"]),
        }
    return figures
