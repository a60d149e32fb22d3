"""A sequence's recurrent state, and the copies of it from which the sequence can go on again.

Unlike a KV cache, such a state cannot be cut back to an earlier token.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from pipeline.device.profile import Allocator
from pipeline.graph.spec import Recurrence

Checkpoint = Sequence[np.ndarray]  # the state of each recurrence. Caches share one, unchanged.

MOST_CHECKPOINTS = 8
SLOTS = 2

_INTERVAL = 256  # tokens between a prompt's regular checkpoints
_LAST_TURNS = 3
_FEW_TOKENS = 16  # so few are about as quick to compute again as a checkpoint is to make


class RecurrentState:
    """A call reads the current slot and writes the spare one, so it changes nothing by itself."""

    def __init__(self, recurrences: Sequence[Recurrence], allocate: Allocator) -> None:
        self.tables = [allocate((SLOTS, *each.state_shape), "float32") for each in recurrences]
        self.current, self.spare = 0, 1
        self.wanted: set[int] = set()  # the lengths at which to make checkpoints

    def views(self) -> Checkpoint:
        return [table[self.current] for table in self.tables]

    def copy(self) -> Checkpoint:
        return [view.copy() for view in self.views()]

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """None: the state before any token."""
        for index, view in enumerate(self.views()):
            view[...] = checkpoint[index] if checkpoint else 0

    def swap(self) -> None:
        self.current, self.spare = self.spare, self.current


def likely_partings(prompt: list[int], start: int, end_ids: Collection[int]) -> set[int]:
    """The lengths, from ``start`` on, at which a later prompt may diverge and needs a checkpoint.

    A retry shares the whole prompt, and an edit shares the turns before it. Many templates also
    change what follows the last turn, once that has been answered.
    """
    turn_ends = [n + 1 for n in range(start, len(prompt) - 1) if prompt[n] in end_ids]
    regular = range(start + -start % _INTERVAL, len(prompt), _INTERVAL)
    lengths = [start]
    for length in sorted([*turn_ends[:1], *turn_ends[-_LAST_TURNS:], *regular]):
        if length >= lengths[-1] + _FEW_TOKENS or length in turn_ends[-1:]:
            lengths.append(length)
    return {*lengths, len(prompt) - 1} - {0}


def thin_out(checkpoints: dict[int, Checkpoint], most: int = MOST_CHECKPOINTS) -> None:
    """Drops those that save the fewest tokens for their distance from the end, but not the last."""
    while len(checkpoints) > most:
        *lengths, last = sorted(checkpoints)
        worth = {n: (n - before) / (last - n) for before, n in pairwise([0, *lengths])}
        del checkpoints[min(worth, key=worth.__getitem__)]
