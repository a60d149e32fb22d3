"""What every engine is asked, and how its answer is timed."""

import time
from dataclasses import dataclass
from typing import Any, TypedDict

SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Request:
    prompt: list[Any]  # token ids; our engine also takes chat messages
    new_tokens: int
    seed: int | None = None  # None is greedy
    ignore_eos: bool = False
    continues: bool = False  # a later turn of a chat, for which the engine may reuse its cache


class Step(TypedDict):
    """One call of the model, or the whole prefill, by the wall clock."""

    seconds: float
    token_ids: list[int]
    # Known only for our engine:
    model_seconds: float  # inside compiled models
    load_seconds: float  # compiling them, or loading them from disk
    compiled: bool


class Clock:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._last = time.perf_counter()

    def tick(self, token_ids: list[int]) -> Step:
        now = time.perf_counter()
        step = Step(
            seconds=now - self._last,
            token_ids=token_ids,
            model_seconds=0,
            load_seconds=0,
            compiled=False,
        )
        self.steps.append(step)
        self._last = now
        return step

    def skip(self) -> None:
        """Leaves out the time since the last tick."""
        self._last = time.perf_counter()


def decode_steps(steps: list[Step]) -> list[Step]:
    """Those after the first token, but for any that loaded a model: a pause measured apart."""
    return [step for step in steps[1:] if not step["load_seconds"]]


def tokens_of(steps: list[Step]) -> list[int]:
    return [token for step in steps for token in step["token_ids"]]


def speeds(steps: list[Step], weight_bytes: int, least_tokens: int) -> dict[str, float]:
    """A reply of under ``least_tokens`` is too short to give a decode speed."""
    figures = {"first_token_ms": 1000 * (steps[0]["seconds"] - steps[0]["load_seconds"])}
    later = decode_steps(steps)
    if later and len(tokens_of(steps)) >= least_tokens:
        seconds, tokens = sum(step["seconds"] for step in later), len(tokens_of(later))
        figures |= {
            "token_ms": 1000 * seconds / tokens,
            "tokens_per_step": tokens / len(later),
            "gb_per_second": weight_bytes * len(later) / seconds / 1e9,
            "reply_tokens": len(tokens_of(steps)),
        }
    return figures
