"""Runs one fixed probe on a device and on the CPU, and says whether they agree.

The probe starts on an empty cache, and then fills the last slots of each window. The slots before
those are not computed: both sides get the same copies of the CPU's first rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pipeline.runtime.cache import KVCache
from pipeline.runtime.runner import Runner
from pipeline.runtime.shapes import Shapes

# Root mean square of a token's error, over that of its values.
LOGIT_TOLERANCE, ROW_TOLERANCE = 0.2, 0.1
_LOGIT_ROWS = 4  # of each call, from its end
_PHRASE = 19  # tokens. Repeating them makes the logits depend strongly on the cache.

Rows = list[np.ndarray]  # for each cache tensor, [heads, tokens, size]


@dataclass(frozen=True)
class Verdict:
    logit_error: float  # the largest that was seen
    row_error: float  # of the first layer's keys and values, as they arrived in the cache
    failure: str | None


@dataclass(frozen=True)
class _Call:
    rows: int
    tokens: list[int]


@dataclass(frozen=True)
class _Passage:
    window: int
    start: int
    calls: list[_Call]


@dataclass(frozen=True)
class _Outcome:
    where: str
    logits: np.ndarray
    rows: Rows


def self_check(
    shapes: Shapes, vocabulary: int, cpu: Callable[[], Runner], device: Callable[[], Runner]
) -> Verdict:
    """Opens the runners one after the other, so that memory need not hold both."""
    passages = _probe(shapes, vocabulary)
    expected, filler = _expect(cpu(), passages)
    runner = device()
    found = (
        outcome
        for passage in passages
        for outcome in _run(runner, passage, filler, passage.window, own_rows=True)
    )
    # Deeper rows of single tokens can differ widely from rounding alone; later logits read them.
    first_layer = sum(tensor.layer == 0 for tensor in runner.graphs.cache_tensors)
    logit_error = row_error = 0.0
    for ours, reference in zip(found, expected, strict=True):
        if not all(np.isfinite(values).all() for values in (ours.logits, *ours.rows)):
            return Verdict(logit_error, row_error, f"values are not finite in {ours.where}")
        logit_error = max(logit_error, _error(_centred(ours.logits), _centred(reference.logits)))
        row_error = max(row_error, *map(_error, ours.rows[:first_layer], reference.rows))
        for what, error, tolerance in (
            ("logits", logit_error, LOGIT_TOLERANCE),
            ("cached rows", row_error, ROW_TOLERANCE),
        ):
            if error > tolerance:
                failure = (
                    f"{what} differ from the CPU's by {error:.0%} in {ours.where}, "
                    f"and {tolerance:.0%} is allowed"
                )
                return Verdict(logit_error, row_error, failure)
    return Verdict(logit_error, row_error, None)


def _probe(shapes: Shapes, vocabulary: int) -> list[_Passage]:
    generator = np.random.RandomState(0)  # the one whose numbers are the same in every numpy
    prefill, decode = shapes.prefill_rows, shapes.decode_rows

    def passage(window: int, at_end: bool) -> _Passage:
        room = min(window, shapes.max_context)
        # A full prefill call, a decode call with spare rows, and one without.
        sizes = [(prefill, min(prefill, max(1, room // 2))), (decode, 1), (decode, decode)]
        ends = [end for end in accumulate(count for _, count in sizes) if end <= room]
        phrase = generator.randint(vocabulary // 100, vocabulary // 8 + 2, _PHRASE)
        tokens = np.resize(phrase, ends[-1]).tolist()
        calls = [
            _Call(rows, tokens[end - count : end])
            for (rows, count), end in zip(sizes, ends, strict=False)
        ]
        return _Passage(window, room - ends[-1] if at_end else 0, calls)

    return [passage(shapes.windows[0], False), *(passage(w, True) for w in shapes.windows)]


def _expect(cpu: Runner, passages: list[_Passage]) -> tuple[list[_Outcome], Rows]:
    """The CPU's logits do not depend on its shapes, so it compiles only one."""
    window = cpu.shapes.windows[-1]
    outcomes = list(_run(cpu, passages[0], [], window, own_rows=False))
    filler = outcomes[0].rows
    for passage in passages[1:]:
        outcomes += _run(cpu, passage, filler, window, own_rows=False)
    return outcomes, filler


def _run(
    runner: Runner, passage: _Passage, filler: Rows, window: int, own_rows: bool
) -> Iterator[_Outcome]:
    cache = KVCache.empty(runner.graphs.cache_tensors, window, runner.profile.allocate)
    if passage.start:
        # Models park their spare attention on the first token, so it is not repeated.
        count = filler[0].shape[1]
        order = np.concatenate([[0], np.resize(np.arange(count > 1, count), passage.start - 1)])
        for view, rows in zip(cache.views(), filler, strict=True):
            view[0, :, : passage.start] = rows[:, order]
        cache.tokens = [0] * passage.start
    length = passage.start + sum(len(call.tokens) for call in passage.calls)
    for call in passage.calls:
        first = len(cache.tokens)
        rows_per_call = call.rows if own_rows else runner.shapes.prefill_rows
        stage, hidden = runner.stages.get(rows_per_call, window), []
        for start in range(0, len(call.tokens), rows_per_call):
            chunk = call.tokens[start : start + rows_per_call]
            hidden.append(stage.run(cache, chunk, length).copy())
            stage.commit(chunk, 0, "prefill")
        logits = runner.stages.head.logits(np.concatenate(hidden)[-_LOGIT_ROWS:])
        yield _Outcome(
            f"a {call.rows}-token call at slot {first:,} of {passage.window:,}",
            np.array([row.copy() for row in logits])[None],
            [view[0, :, first : len(cache.tokens)].copy() for view in cache.views()],
        )


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=-1, keepdims=True)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """That of the worst token. The arrays are ``[heads, tokens, size]``."""
    expected = expected.astype(np.float64)
    errors, sizes = (np.square(part).sum(axis=(0, 2)) for part in (found - expected, expected))
    return float(np.sqrt(errors / np.maximum(sizes, 1e-12)).max())
