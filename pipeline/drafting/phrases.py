"""Common continuations in assistants' replies, for drafts where the conversation has no match.

The table is counted from a text that ships with the package, in each model's own tokens. It holds
nothing of a user's. docs/drafts.md says how the text was made.
"""

import gzip
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from pipeline.store import Store
from pipeline.text.tokenizer import Tokenizer

Guess = tuple[int, float]  # a token, and its chance if all the guesses before it were right

_TEXT = Path(__file__).with_name("phrases.txt.gz")
_BITS = 20  # for each token of a key; three fit a 64-bit integer
# Smoothing for contexts of 1, 2 and 3 tokens: added to their counts, so rare ones get low chances.
_DOUBT = (8.0, 3.5, 2.0)


@dataclass(frozen=True)
class Phrases:
    keys: np.ndarray  # sorted
    tokens: np.ndarray
    chances: np.ndarray

    @classmethod
    def of(cls, name: str, tokenizer: Tokenizer, store: Store) -> Phrases:
        def count() -> tuple[np.ndarray, ...]:
            return astuple(
                cls.counted(tokenizer.encode(gzip.decompress(_TEXT.read_bytes()).decode()))
            )

        key = [tokenizer.identity, store.content_hash(_TEXT), store.code_hash([Path(__file__)])]
        return cls(*store.remember_arrays("phrases", key, count, label=name))

    @classmethod
    def counted(cls, ids: list[int]) -> Phrases:
        spans = np.lib.stride_tricks.sliding_window_view(np.array(ids, np.int64), len(_DOUBT) + 1)
        *context, following = spans.T
        orders = zip(_keys(context), _DOUBT, strict=True)
        parts = [_commonest(keys, following, doubt) for keys, doubt in orders]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))  # longer keys are larger

    def after(self, recent: list[int]) -> Guess:
        best = (0, 0.0)
        for key in _keys(recent[-len(_DOUBT) :]):
            index = self.keys.searchsorted(key)
            if index < len(self.keys) and self.keys[index] == key and self.chances[index] > best[1]:
                best = int(self.tokens[index]), float(self.chances[index])
        return best


def _keys[Ids: (int, np.ndarray)](context: list[Ids]) -> list[Ids]:
    """One for the last token, one for the last two, and so on."""
    keys = [context[-1] + 1]
    for token in reversed(context[:-1]):
        keys.append(keys[-1] | (token + 1) << _BITS * len(keys))
    return keys


def _commonest(keys: np.ndarray, following: np.ndarray, doubt: float) -> tuple[np.ndarray, ...]:
    """Each distinct key, the token that follows it most often, and that token's chance."""
    distinct, key_numbers, totals = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(key_numbers << _BITS | following, return_counts=True)
    ranked = np.lexsort((-counts, pairs >> _BITS))
    best = ranked[np.unique(pairs[ranked] >> _BITS, return_index=True)[1]]
    return distinct, pairs[best] % 2**_BITS, counts[best] / (totals + doubt)
