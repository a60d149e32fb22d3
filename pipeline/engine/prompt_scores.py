"""The log-probabilities of recent prompts. Without them, a cached prefix must be run again."""

from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.decoding.logprobs import Measure
from pipeline.device.kv_cache import shared_length
from pipeline.reply import TokenLogprobs

_MOST_PROMPTS, _MOST_CANDIDATES = 64, 200_000  # about 30 MB


@dataclass(eq=False)
class PromptScores:
    token_ids: list[int]
    alternatives: int
    entries: list[TokenLogprobs] = field(default_factory=list)  # of token 1, 2, ...
    rope_step: int = 0

    @property
    def wanted(self) -> range:
        """The positions whose logits are still needed."""
        return range(len(self.entries), len(self.token_ids) - 1)

    def add(self, measure: Measure, logits: np.ndarray) -> None:
        self.entries.append(measure(self.token_ids[len(self.entries) + 1], logits))


class RecentScores:
    """The scores of recent prompts, including those that are still being computed."""

    def __init__(self) -> None:
        self._recent: list[PromptScores] = []  # least recently used first

    def fill(self, scores: PromptScores, rope_step: int) -> None:
        """Gives ``scores`` the entries that are known for its prefix, and keeps it for others."""
        if scores in self._recent:
            self._recent.remove(scores)
        if not scores.entries:
            scores.rope_step = rope_step
        for other in self._recent:
            if other.alternatives >= scores.alternatives and other.rope_step == scores.rope_step:
                shared = max(0, shared_length(scores.token_ids, other.token_ids) - 1)
                known = other.entries[len(scores.entries) : shared]
                if other.alternatives > scores.alternatives:
                    known = [replace(each, top=each.top[: scores.alternatives]) for each in known]
                scores.entries += known
        self._recent.append(scores)
        sizes = [len(each.token_ids) * (1 + each.alternatives) for each in self._recent]
        while len(sizes) > _MOST_PROMPTS or sum(sizes[:-1]) > _MOST_CANDIDATES:
            del sizes[0], self._recent[0]

    def clear(self) -> None:
        self._recent.clear()
