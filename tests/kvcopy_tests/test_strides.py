"""Both paths write what numpy writes, and nothing else."""

import numpy as np
import openvino as ov
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcopy
from kvcopy import native

from .layouts import TYPES, place, tokens

KINDS = ["dense", "transposed", "columns", "strided", "tensor", "region"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
seeds = st.integers(0, 2**32)


def random_pair(rng, src_tokens, dst_tokens):
    rank = int(rng.integers(1, 6))
    axis = int(rng.integers(-rank, rank))
    shape = rng.choice([1, 2, 3, 8, 13] if rank < 4 else [1, 2, 3], rank).tolist()
    if rng.random() < 0.03:
        shape[rng.integers(rank)] = 0
    dtype, placed = rng.choice(TYPES), []
    for length in src_tokens, dst_tokens:
        shape[axis] = length + int(rng.integers(3))
        placed.append(place(rng, tuple(shape), dtype, rng.choice(KINDS)))
    return *placed, axis


def check(path, pairs, src_start, dst_start, count):
    sources = [src.memory.copy() for src, _, _ in pairs]
    expected = [
        dst.expect(axis, dst_start, tokens(src.view, axis, src_start, count))
        for src, dst, axis in pairs
    ]
    plan = kvcopy.Plan([(s.value, d.value) for s, d, _ in pairs], axis=[a for *_, a in pairs])
    assert plan.run(src_start=src_start, dst_start=dst_start, count=count) == path
    for (src, dst, _), source, wanted in zip(pairs, sources, expected, strict=True):
        assert np.array_equal(dst.memory, wanted)
        assert np.array_equal(src.memory, source)


def check_random_plan(path, seed):
    rng = np.random.default_rng(seed)
    src_start, dst_start = rng.integers(0, 4, 2).tolist()
    count = int(rng.choice([0, 1, 1, 2, 3, 4, 8, 9, 17, 70]))
    pairs = [random_pair(rng, src_start + count, dst_start + count) for _ in range(4)]
    check(path, pairs, src_start, dst_start, count)


def force_threads_and_streaming(patch, threads):
    patch.setattr(native, "usable_cores", lambda: threads)
    patch.setattr(native, "BYTES_PER_THREAD", 1)
    patch.setattr(native, "STREAM_BYTES", 1)


@seeded
@given(seed=seeds)
def test_any_layouts_match_numpy(path, seed):
    check_random_plan(path, seed)


@pytest.mark.parametrize("path", ["native"], indirect=True)
@settings(seeded, max_examples=100)
@given(seed=seeds, threads=st.integers(2, 5))
def test_any_layouts_match_numpy_in_threads(path, seed, threads):
    with pytest.MonkeyPatch.context() as patch:
        force_threads_and_streaming(patch, threads)
        check_random_plan(path, seed)


@pytest.mark.parametrize("path", ["native"], indirect=True)
def test_every_run_length_and_alignment(path, monkeypatch):
    force_threads_and_streaming(monkeypatch, 1)
    rng = np.random.default_rng(0)
    for count in [*range(1, 70), *range(500, 650)]:
        start = count % 67
        src = place(rng, (3, count + 1), "u1", "dense")
        dst = place(rng, (3, start + count), "u1", "dense")
        check(path, [(src, dst, 1)], 1, start, count)


@pytest.mark.parametrize("size", [7, 8, 12, 64])
def test_rows_into_a_transposed_cache(path, size):
    rng = np.random.default_rng(size)
    for count in 1, 4, 7, 8, 9, 64, 65, 131:
        src = place(rng, (1, 2, size, count + 2), "f2", "transposed")
        dst = place(rng, (1, 2, size, count + 5), "f2", "dense")
        check(path, [(src, dst, 3)], 2, 5, count)


@pytest.mark.parametrize("axis", [2, 3])
def test_a_prefill_sized_copy(path, axis):
    rng = np.random.default_rng(0)
    src, dst = (
        place(rng, (1, 40, 128, 128)[:axis] + (length,) + (128,) * (3 - axis), "f2", "tensor")
        for length in (1024, 1152)
    )
    assert src.view.nbytes > native.STREAM_BYTES
    check(path, [(src, dst, axis)], 24, 0, 1000)


def test_a_rank_that_the_kernel_does_not_take_goes_to_copy_to(path):
    rng = np.random.default_rng(0)
    deep = place(rng, (2,) * 9, "f2", "columns"), place(rng, (2,) * 9, "f2", "dense"), 4
    plain = place(rng, (2, 2), "f2", "dense"), place(rng, (2, 2), "f2", "dense"), 1
    check("copy_to", [deep, plain], 1, 0, 1)
    plan = kvcopy.Plan([(src.value, dst.value) for src, dst, _ in (deep, plain)], axis=1)
    assert plan.paths == ("copy_to", path)


def test_a_broadcast_read_only_source(path):
    src, dst = np.broadcast_to(np.arange(3.0), (2, 4, 3)), np.zeros((2, 6, 3))
    assert kvcopy.copy_tokens(src, dst, axis=1, dst_start=2) == path
    assert np.array_equal(dst[:, 2:], src)
    assert not dst[:, :2].any()


@pytest.mark.parametrize("kind", [ov.Type.bf16, ov.Type.f8e4m3, ov.Type.u4, ov.Type.boolean])
def test_types_that_only_openvino_has(path, kind):
    src, dst = ov.Tensor(kind, [2, 5, 6]), ov.Tensor(kind, [2, 7, 6])
    source = src.data.view(np.uint8).reshape(2, 5, -1)
    target = dst.data.view(np.uint8).reshape(2, 7, -1)
    source[...] = np.arange(source.size).reshape(source.shape)
    target[...] = 255
    expected = target.copy()
    expected[:, 3:6] = source[:, 1:4]
    assert kvcopy.copy_tokens(src, dst, axis=1, src_start=1, dst_start=3, count=3) == path
    assert np.array_equal(target, expected)


@seeded
@given(seed=seeds, kind=st.sampled_from(KINDS), axis=st.integers(0, 2))
def test_a_shift_within_one_tensor(path, seed, kind, axis):
    rng = np.random.default_rng(seed)
    cache = place(rng, (9, 9, 9), "f2", kind)
    count = int(rng.integers(10))
    src_start, dst_start = rng.integers(0, 10 - count, 2)
    expected = cache.expect(axis, dst_start, tokens(cache.view, axis, src_start, count))
    assert kvcopy.copy_tokens(cache.value, cache.value, axis, src_start, dst_start, count) == path
    assert np.array_equal(cache.memory, expected)


def test_every_source_is_read_before_any_pair_writes(path):
    first, second = np.zeros((2, 3)), np.ones((2, 3))
    kvcopy.Plan([(first, second), (second, first)], axis=1).run()
    assert first.all()
    assert not second.any()


def test_layers_interleaved_in_one_array(path):
    src, dst = np.arange(24).reshape(4, 3, 2), np.zeros((4, 3, 2), int)
    kvcopy.Plan([(src[:, layer], dst[:, layer]) for layer in range(3)], axis=0).run()
    assert np.array_equal(dst, src)
