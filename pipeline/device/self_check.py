"""Runs one fixed probe on a device and on the CPU, and says whether they agree in a window.

The probe fills the window's last slots. The slots before those are not computed: both sides get the
same copies of the CPU's first rows. In the first window it also starts on an empty cache.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from pipeline.device.executor import Call, Executor, Part
from pipeline.device.kv_cache import LayerRows, Neighbours, RetroToken, Snapshot
from pipeline.device.shapes import Shapes
from pipeline.errors import NumericalError
from pipeline.graph.spec import RetroShape
from pipeline.graph.static import Graphs

# Root mean square of a token's error, over that of its values.
LOGIT_TOLERANCE, ROW_TOLERANCE = 0.2, 0.1
_LOGIT_ROWS = 4  # of each call, from its end
_PHRASE = 19  # tokens. Repeating them makes the logits depend strongly on the cache.

Rows = list[dict[str, np.ndarray]]  # for each layer and role, [1, heads, tokens, size]


@dataclass(frozen=True)
class Verdict:
    logit_error: float  # the largest that was seen
    row_error: float  # of the first layer's keys and values, as they arrived in the cache
    failure: str | None
    call_seconds: dict[str, float] = field(default_factory=dict)  # on the device, by rows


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
    seconds: dict[str, float] = field(default_factory=dict)


def self_check(
    shapes: Shapes,
    window: int,
    vocabulary: int,
    cpu: Callable[[], Executor],
    device: Callable[[], Executor],
) -> Verdict:
    """Opens the executors one after the other, so that memory need not hold both."""
    opening, *passages = _probe(shapes, window, vocabulary)
    reference_executor = cpu()
    from_empty = list(_run(reference_executor, opening, [], own_rows=False))
    filler = from_empty[0].rows
    expected = [each for p in passages for each in _run(reference_executor, p, filler, False)]
    del reference_executor
    if window == shapes.windows[0]:
        passages, expected = [opening, *passages], from_empty + expected
    executor = device()
    found = (each for p in passages for each in _run(executor, p, filler, own_rows=True))
    logit_error = row_error = 0.0
    seconds: dict[str, float] = {}
    for ours, reference in zip(found, expected, strict=True):
        arrays = [ours.logits, *(array for layer in ours.rows for array in layer.values())]
        if not all(np.isfinite(array).all() for array in arrays):
            return Verdict(logit_error, row_error, f"values are not finite in {ours.where}")
        logit_error = max(logit_error, _error(_centred(ours.logits), _centred(reference.logits)))
        # Deeper rows of single tokens can differ widely by rounding alone. The logits read them.
        first = ours.rows[0]
        for role, wanted in reference.rows[0].items():
            row_error = max(row_error, _error(first[role][0], wanted[0]))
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
        seconds |= ours.seconds
    return Verdict(logit_error, row_error, None, seconds)


def _probe(shapes: Shapes, window: int, vocabulary: int) -> list[_Passage]:
    """The first starts on an empty cache."""
    generator = np.random.RandomState(0)  # the one whose numbers are the same in every numpy
    prefill, decode = shapes.prefill_rows[0], shapes.decode_rows
    room = min(window, shapes.max_context)

    def passage(sizes: list[tuple[int, int]], at_end: bool) -> _Passage:
        ends = [end for end in accumulate(count for _, count in sizes) if end <= room]
        phrase = generator.randint(vocabulary // 100, vocabulary // 8 + 2, _PHRASE)
        tokens = np.resize(phrase, ends[-1]).tolist()
        calls = [
            _Call(rows, tokens[end - count : end])
            for (rows, count), end in zip(sizes, ends, strict=False)
        ]
        return _Passage(window, room - ends[-1] if at_end else 0, calls)

    # A full prefill call, a decode call with spare rows, and one without.
    usual = [(prefill, min(prefill, max(1, room // 2))), (decode, 1), (decode, decode)]
    wide = [shape.rows for shape in shapes.models(window) if shape.rows > max(prefill, decode)]
    at_end = [usual, *([(rows, min(rows, room))] for rows in wide)]
    return [passage(usual, False), *(passage(sizes, True) for sizes in at_end)]


def _run(executor: Executor, passage: _Passage, filler: Rows, own_rows: bool) -> Iterator[_Outcome]:
    """With ``own_rows``, calls have the probe's row counts. Otherwise they have the widest."""
    cache = executor.new_cache(executor.shapes.cache_slots(passage.window))
    retro = executor.retro
    if passage.start:
        cache.load(_filled(executor.graphs, filler, passage.start), passage.start)
        if retro:
            token = RetroToken(np.zeros(retro.hidden_size, np.float16), _neighbours(retro, 0))
            cache.retro = [token] * passage.start
    length = passage.start + sum(len(call.tokens) for call in passage.calls)
    for call in passage.calls:
        first, logits, seconds = len(cache.tokens), [], {}
        where = f"a {call.rows}-token call at slot {first:,} of {passage.window:,}"
        rows = call.rows if own_rows else executor.shapes.rows[-1]
        for start in range(0, len(call.tokens), rows):
            chunk = call.tokens[start : start + rows]
            wanted = range(max(len(call.tokens) - _LOGIT_ROWS - start, 0), len(chunk))
            ends = retro.ends(len(cache.tokens), len(chunk)) if retro else ()
            part = Part(
                cache, chunk, len(wanted), (), [_neighbours(retro, n) for n in ends if retro]
            )
            try:
                for _ in range(1 + own_rows):  # the first time includes setting up
                    began = time.perf_counter()
                    executor.run(Call([part], rows, length))
                seconds[str(rows)] = time.perf_counter() - began
            except NumericalError:
                if not own_rows:  # on the CPU, so the model itself is at fault
                    raise
                yield _Outcome(where, np.array([np.nan]), [])
                return
            logits += [each.copy() for each in executor.logits(wanted)]
            executor.commit(cache, 0, chunk)
        stop = len(cache.tokens)
        yield _Outcome(
            where,
            np.array(logits)[None],
            [layer.read(stop, first).by_role(stop) for layer in cache.layers],
            seconds,
        )


def _filled(graphs: Graphs, filler: Rows, length: int) -> Snapshot:
    # The first token is an attention sink, so it is not repeated.
    count = filler[0]["key"].shape[2]
    order = np.concatenate([[0], np.resize(np.arange(count > 1, count), length - 1)])
    layers = []
    for index, layer in enumerate(graphs.geometry.layers):
        tensors = graphs.layer_tensors(index)
        arrays = [tensor.by_token(filler[index][tensor.role][:, :, order]) for tensor in tensors]
        layers.append(LayerRows(tensors, layer.sliding_window, 0, arrays))
    return Snapshot(layers, [0] * length)


def _neighbours(shape: RetroShape, seed: int) -> Neighbours:
    size = shape.neighbours, shape.retrieved
    return Neighbours((), np.random.RandomState(seed).randint(shape.vocabulary, size=size))


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=-1, keepdims=True)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """That of the worst token. The arrays are ``[heads, tokens, size]``."""
    expected = expected.astype(np.float64)
    errors, sizes = (np.square(part).sum(axis=(0, 2)) for part in (found - expected, expected))
    return float(np.sqrt(errors / np.maximum(sizes, 1e-12)).max())
