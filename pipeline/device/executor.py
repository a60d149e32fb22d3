"""What the engine asks of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from pipeline.device.kv_cache import KVCache, Neighbours
from pipeline.device.profile import Profile
from pipeline.device.shapes import Shapes
from pipeline.errors import DeviceUnavailable
from pipeline.graph.spec import RetroShape
from pipeline.graph.static import Graphs, cause_of


@dataclass(frozen=True)
class Part:
    """One sequence's tokens in a call. They follow those in its cache."""

    cache: KVCache
    token_ids: Sequence[int]
    num_logits: int  # the last tokens, whose logits may be asked for
    # The last tokens may be alternatives, each to the token at one of these indices. An alternative
    # sees only what precedes that token. All lie in the same block of the cache.
    replaces: Sequence[int] = ()
    neighbours: Sequence[Neighbours] = ()  # with retrieval, of each chunk that its tokens end

    @property
    def chain_length(self) -> int:
        """The number of tokens before the alternatives. These have consecutive positions."""
        return len(self.token_ids) - len(self.replaces)

    @cached_property
    def positions(self) -> list[int]:
        start = len(self.cache.tokens)
        return [start + index for index in (*range(self.chain_length), *self.replaces)]


@dataclass(frozen=True)
class Call:
    """One pass through the layers. Its parts take the rows in order, with no gaps."""

    parts: Sequence[Part]
    rows: int  # of the graph
    length: int  # of a whole sequence. It picks the RoPE factors, which all the parts must share.

    @cached_property
    def spans(self) -> list[slice]:
        """The rows of each part."""
        edges = accumulate((len(part.token_ids) for part in self.parts), initial=0)
        return [slice(*pair) for pair in pairwise(edges)]


class Executor(ABC):
    """Runs a model's compiled graphs. For one thread at a time."""

    def __init__(self, graphs: Graphs, profile: Profile, shapes: Shapes) -> None:
        self.graphs = graphs
        self.profile = profile
        self.shapes = shapes
        self.retro: RetroShape | None = None
        self.taps: tuple[int, ...] = ()  # the layers whose inputs ``features`` gives
        self.attention_seconds: list[float] = []  # of each part of the last call, if they are known

    @abstractmethod
    def load(self, wanted: Callable[[], bool] = lambda: True, start: int = 0) -> None:
        """While ``wanted()``, readies what calls at position ``start`` would wait for."""

    def clear(self) -> None:  # noqa: B027
        """Forgets any rows that it holds itself."""

    @abstractmethod
    def run(self, call: Call) -> None:
        """Runs the layers. No cache gains a token until ``commit``."""

    @abstractmethod
    def logits(self, rows: Sequence[int]) -> Iterator[np.ndarray]:
        """``[vocabulary]`` for these rows of the last call, each valid until the next is taken."""

    @abstractmethod
    def commit(self, cache: KVCache, row: int, token_ids: Sequence[int]) -> None:
        """Adds tokens of the last call, from ``row`` on, to their cache.

        An accepted alternative needs a commit of its own, after the chain's.
        """

    @abstractmethod
    def takes(self, cache: KVCache, window: int) -> bool:
        """Whether it decodes from ``cache`` as it is, in this window."""

    def features(self, rows: slice) -> np.ndarray:
        """``[rows, taps * hidden_size]``, of the last call.

        The final hidden state is zero in a row whose logits were not read.
        """
        raise NotImplementedError

    @property
    def arithmetic(self) -> str | None:
        """A digest that changes if any bit of a cached row could. None unless batch-invariant."""
        return None

    def new_cache(self, slots: int) -> KVCache:
        return KVCache.empty(self.graphs, slots, self.shapes.rows[-1], self.profile.allocate)


def fill_rows(tokens: np.ndarray, positions: np.ndarray, call: Call) -> None:
    """Spare rows repeat the last token, so that their position is valid even at the very end."""
    for part, span in zip(call.parts, call.spans, strict=True):
        tokens[span], positions[span] = part.token_ids, part.positions
    count = call.spans[-1].stop
    tokens[count:], positions[count:] = tokens[count - 1], positions[count - 1]


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turns OpenVINO's errors into a ``DeviceUnavailable`` that begins with ``failure``."""
    try:
        yield
    except RuntimeError as error:
        raise DeviceUnavailable(f"{failure}: {cause_of(error)}") from error
