"""Snapshots of recent conversations, so that a chat's cache survives an unrelated request."""

from pipeline.device.kv_cache import KVCache, Snapshot, State

_FEW_TOKENS = 16  # so few are as quick to compute again
# A snapshot is a whole copy, so it must save an eighth of its tokens, or at least this many.
_MANY_TOKENS = 128
_MOST_STATES = 64  # every request is compared with each


class PrefixCache:
    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self.states: list[Snapshot] = []  # least recently used first

    def touch(self, used: State) -> None:
        self.states.sort(key=lambda state: state is used)

    def keep(self, cache: KVCache, surviving: int, room: float) -> None:
        """Copies ``cache``, which is about to lose all but its ``surviving`` first tokens."""
        room = min(room, self._budget)
        if not _is_worth_keeping(cache, surviving) or (size := cache.size) > room:
            return
        if not all(_is_worth_keeping(cache, _shared(cache, state)) for state in self.states):
            return
        self.states = [s for s in self.states if _is_worth_keeping(s, _shared(s, cache))]
        del self.states[: 1 - _MOST_STATES]
        self.drop_down_to(room - size)
        self.states.append(cache.snapshot())

    def drop_down_to(self, size: float) -> None:
        sizes = [state.size for state in self.states]
        while sizes and sum(sizes) > size:
            del sizes[0], self.states[0]

    def clear(self) -> None:
        self.states = []


def _shared(state: State, other: State) -> int:
    return other.reusable(state.tokens, state.rope_step)


def _is_worth_keeping(state: State, surviving: int) -> bool:
    """Whether enough would be lost. A reply alone does not count: the chat has moved past it."""
    lost = len(state.tokens) - surviving
    if surviving >= max(state.prompt_length - _FEW_TOKENS, _FEW_TOKENS):
        return False
    return lost >= max(_FEW_TOKENS, min(_MANY_TOKENS, len(state.tokens) // 8))
