"""What the engine asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pipeline.device.kv_cache import KVCache
from pipeline.device.profile import Profile
from pipeline.device.shapes import Shapes
from pipeline.errors import DeviceUnavailable
from pipeline.graph.static import Graphs, cause_of


@dataclass(frozen=True)
class Call:
    """One pass through the layers, for tokens that follow the cached ones."""

    token_ids: Sequence[int]
    rows: int  # of the graph that takes them
    length: int  # of the whole sequence, for RoPE factors that depend on it
    num_logits: int  # the last tokens, whose logits may be asked for


class Executor(ABC):
    """Runs a model's compiled graphs. For one thread at a time."""

    def __init__(self, graphs: Graphs, profile: Profile, shapes: Shapes) -> None:
        self.graphs = graphs
        self.profile = profile
        self.shapes = shapes

    @abstractmethod
    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        """While ``wanted()``, readies what calls at position ``start`` would wait for."""

    @abstractmethod
    def cache_for(self, window: int) -> KVCache:
        """The cache that calls in this window use. Several windows may have the same one."""

    @abstractmethod
    def clear(self) -> None:
        """Empties every cache, down to its values: a masked NaN would still spread."""

    @abstractmethod
    def run(self, cache: KVCache, call: Call) -> None:
        """Leaves the cached tokens as they are."""

    @abstractmethod
    def logits(self, row: int) -> np.ndarray:
        """Those that follow a token of the last call. They are valid until the next request."""

    @abstractmethod
    def commit(self, cache: KVCache, token_ids: Sequence[int]) -> None:
        """Adds the first tokens of the last call to the cache."""

    @property
    def arithmetic(self) -> str | None:
        """Differs wherever the last bit of a cached row could. None if no bit is promised."""
        return None

    def new_cache(self, slots: int) -> KVCache:
        return KVCache.empty(self.graphs, slots, self.shapes.rows[-1], self.profile.allocate)


def fill_rows(tokens: np.ndarray, positions: np.ndarray, call: Call, start: int) -> None:
    """Spare rows repeat the last token, so that their position is valid even at the very end."""
    count = len(call.token_ids)
    tokens[:count] = call.token_ids
    tokens[count:] = call.token_ids[-1]
    positions[:count] = range(start, start + count)
    positions[count:] = start + count - 1


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceUnavailable(f"{failure}: {cause_of(error)}") from error
