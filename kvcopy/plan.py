"""Copies that are checked once and run many times."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NoReturn

from kvcopy import fallback, native
from kvcopy.errors import CopyRefused
from kvcopy.layout import Pair, TensorLike, read_pair, whole_number
from kvcopy.lifetime import Lease
from kvcopy.native import Backend
from kvcopy.overlap import sources_are_overwritten

_ANY_LENGTH = 2**62


class Plan:
    """Pairs of ``(source, destination)`` that are copied together.

    ``axis`` is the token axis: one for all pairs, or one for each. ``paths`` says how each pair is
    copied, and ``path`` is ``"native"`` if the C kernel takes them all, else ``"copy_to"``.
    """

    def __init__(
        self, pairs: Iterable[tuple[TensorLike, TensorLike]], axis: int | Iterable[int]
    ) -> None:
        self._pairs = _read_pairs(list(pairs), axis)
        use_kernel = native.backend() == "native"
        self._lease = Lease(operand.array for pair in self._pairs for operand in pair)
        self._overlapping = sources_are_overwritten(self._pairs)
        self._src_tokens = min((source.tokens for source, _ in self._pairs), default=_ANY_LENGTH)
        self._dst_tokens = min((target.tokens for _, target in self._pairs), default=_ANY_LENGTH)

        self.paths: tuple[Backend, ...] = tuple(
            "native" if use_kernel and native.takes(pair) else "copy_to" for pair in self._pairs
        )
        self.path: Backend = "native" if use_kernel and "copy_to" not in self.paths else "copy_to"
        self._kernel, self._fallbacks = self._split_by_path(self._pairs)

    def run(self, src_start: int = 0, dst_start: int = 0, count: int | None = None) -> Backend:
        """Copy ``count`` tokens in every pair (default: the rest of the shortest source)."""
        src_start = whole_number("src_start", src_start)
        dst_start = whole_number("dst_start", dst_start)
        if count is None:
            count = max(self._src_tokens - src_start, 0) if self._pairs else 0
        count = whole_number("count", count)
        if count < 0:
            raise CopyRefused(f"count must not be negative, but is {count}.")
        if not 0 <= src_start <= self._src_tokens - count:
            raise _out_of_bounds("source", src_start, count, self._src_tokens)
        if not 0 <= dst_start <= self._dst_tokens - count:
            raise _out_of_bounds("destination", dst_start, count, self._dst_tokens)
        self._lease.check()

        kernel, fallbacks = self._kernel, self._fallbacks
        if self._overlapping:  # read every source before writing anything
            staged = [
                (replace(source, array=source.select(src_start, count).copy(), tensor=None), target)
                for source, target in self._pairs
            ]
            kernel, fallbacks = self._split_by_path(staged)
            src_start = 0
        if kernel is not None:
            kernel.run(src_start, dst_start, count)
        for source, target in fallbacks:
            fallback.copy(source, target, src_start, dst_start, count)
        return self.path

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Plan holds addresses, so it cannot be copied or pickled.")

    def _split_by_path(self, pairs: list[Pair]) -> tuple[native.Kernel | None, list[Pair]]:
        by_path: dict[Backend, list[Pair]] = {"native": [], "copy_to": []}
        for pair, path in zip(pairs, self.paths, strict=True):
            by_path[path].append(pair)
        return native.Kernel(by_path["native"]) if by_path["native"] else None, by_path["copy_to"]


def copy_tokens(
    src: TensorLike,
    dst: TensorLike,
    axis: int,
    src_start: int = 0,
    dst_start: int = 0,
    count: int | None = None,
) -> Backend:
    """Copy tokens from one tensor to another, and return the path that ran."""
    return Plan([(src, dst)], axis).run(src_start, dst_start, count)


def _read_pairs(
    pairs: list[tuple[TensorLike, TensorLike]], axis: int | Iterable[int]
) -> list[Pair]:
    axes = list(axis) if isinstance(axis, Iterable) else [axis] * len(pairs)
    if len(axes) != len(pairs):
        raise CopyRefused(f"There are {len(pairs)} pairs but {len(axes)} axes.")
    checked = []
    for index, (src, dst) in enumerate(pairs):
        try:
            checked.append(read_pair(src, dst, axes[index]))
        except CopyRefused as error:
            raise CopyRefused(f"Pair {index}: {error}") from error.__cause__
    return checked


def _out_of_bounds(side: str, start: int, count: int, tokens: int) -> CopyRefused:
    return CopyRefused(f"Tokens {start} to {start + count} are outside the {side}'s {tokens}.")
