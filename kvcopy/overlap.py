"""Finds tensors of one plan that share memory."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kvcopy.errors import CopyRefused
from kvcopy.layout import Pair

_MAX_WORK = 10_000  # the exact test is exponential at worst; past this, assume an overlap


def sources_are_overwritten(pairs: Sequence[Pair]) -> bool:
    """Whether a source shares bytes with a destination. Refuses a byte with two writers."""
    spans = []
    for source, target in pairs:
        if _overlaps_itself(target.array):
            raise CopyRefused(
                f"The destination's elements may overlap: its shape is {target.array.shape} and "
                f"its strides are {target.array.strides}."
            )
        for array, written in (source.array, False), (target.array, True):
            if array.size:
                spans.append((*byte_bounds(array), written, array))

    overwritten = False
    open_spans: list[tuple[int, bool, np.ndarray]] = []
    for low, high, written, array in sorted(spans, key=lambda span: span[0]):
        open_spans = [span for span in open_spans if span[0] > low]
        for _, other_written, other in open_spans:
            if (written or other_written) and _share_bytes(array, other):
                if written and other_written:
                    raise CopyRefused("Two destinations share memory.")
                overwritten = True
        open_spans.append((high, written, array))
    return overwritten


def _share_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    return np.may_share_memory(first, second, _MAX_WORK)


def _overlaps_itself(array: np.ndarray) -> bool:
    if not array.size:
        return False
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False
