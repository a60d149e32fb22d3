"""What a pipeline asks of the system's memory, and what it gives back."""

import ctypes
import gc
import mmap
import sys
import weakref

import numpy as np
import psutil
import pytest

from pipeline import StaticLLMPipeline
from pipeline.runtime import pages, runner, shapes, stage
from pipeline.runtime.compiler import Compiler
from pipeline.runtime.memory import Memory
from tests.engine.helpers import CONTEXT, GREEDY, load, outcome, random_ids, shapes_of

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's calls")
HUGE = 2 << 20


def test_a_small_machine_holds_two_models_and_drafts_in_the_decode_model(tiny, monkeypatch):
    roomy = shapes_of(load(tiny("llama").ir))
    monkeypatch.setattr(Memory, "now", lambda: Memory(1 << 16, 1 << 16))
    small = shapes_of(StaticLLMPipeline(tiny("llama").ir, "CPU"))
    assert (len(roomy.rows), len(small.rows)) == (3, 2)
    assert 1 == roomy.decode_rows < small.decode_rows < small.prefill_rows


def test_a_window_has_one_cache_however_often_it_is_entered(llm):
    seen = []
    for length in (CONTEXT - 9, 9, CONTEXT - 9):
        llm.reset()
        llm.logits(random_ids(length))
        seen.append(llm._runner.cache)
    assert seen[0] is seen[2] is not seen[1]


def test_the_heap_is_trimmed_once_for_each_model_and_before_the_turn(tiny, monkeypatch):
    trims = []
    monkeypatch.setattr(stage, "release_heap", lambda: trims.append(1))
    llm = load(tiny("llama").ir)
    llm.prepare()
    assert len(trims) == 2
    llm.generate([5, 6, 7], max_new_tokens=9, **GREEDY)
    assert len(trims) == 2


def test_compiling_ahead_holds_one_model_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(shapes, "_SPARE_BYTES", 0)  # as for a model of real size
    alive, held, original = weakref.WeakSet(), [], Compiler.load

    def tracking(compiler, shape, role):
        held.append(len(alive))
        alive.add(compiled := original(compiler, shape, role))
        return compiled

    llm = load(tiny("llama").ir)
    monkeypatch.setattr(Compiler, "load", tracking)
    llm.compile_all()
    assert held == [0] + [1] * len(shapes_of(llm).bodies)  # the one is the head


@on_linux
def test_freed_blocks_leave_the_resident_set():
    blocks = [bytearray(b"\1" * 100_000) for _ in range(1000)]
    del blocks[::2]  # holes, which the allocator cannot give back by shrinking its heap
    before = psutil.Process().memory_info().rss
    pages.release_heap()
    assert before - psutil.Process().memory_info().rss > 40e6


@on_linux
def test_a_blob_is_mapped_for_as_long_as_its_model_lives(tiny, tmp_path):
    def mapped():
        gc.collect()
        files = psutil.Process().memory_maps()
        return [f.rss for f in files if str(tmp_path) in f.path and f.path.endswith(".blob")]

    replies = []
    for from_disk in (False, True):
        with load(tiny("llama", "int4").ir, cache_dir=tmp_path) as llm:
            llm.prepare()
            assert bool(mapped()) == from_disk
            replies.append(outcome(llm.generate([5, 6], max_new_tokens=9, **GREEDY)))
        assert not mapped()
    assert replies[0] == replies[1]


@on_linux
def test_a_mapped_file_leaves_the_resident_set_and_can_still_be_read(tmp_path):
    (file := tmp_path / "a file").write_bytes(b"\1" * HUGE)
    mapping = np.memmap(file, np.uint8, mode="c")

    def resident():
        return sum(f.rss for f in psutil.Process().memory_maps() if f.path == str(file))

    assert (mapping.all(), resident()) == (True, HUGE)
    pages.release_pages(file)
    assert (resident(), mapping.all()) == (0, True)


@pytest.mark.parametrize(("prepared", "steps", "gathered"), [(1, 0, 1), (0, 5, 0), (0, 9, 1)])
def test_huge_pages_wait_for_idle_time_or_a_long_reply(
    tiny, monkeypatch, prepared, steps, gathered
):
    events = []
    monkeypatch.setattr(pages.HugePages, "look_again", lambda _: events.append("loaded"))
    monkeypatch.setattr(pages.HugePages, "gather", lambda *_: events.append("gathered"))
    monkeypatch.setattr(runner, "_CALLS_WORTH_HUGE_PAGES", 7)
    llm = load(tiny("llama").ir, speculate=False)
    if prepared:
        llm.prepare()
    llm.generate([5], max_new_tokens=steps + 1, **GREEDY)
    assert (events[0], events[-1]) == ("loaded", "gathered" if gathered else "loaded")


def region(touched):
    """Memory that spans whole huge pages, and their addresses."""
    memory = mmap.mmap(-1, 3 * HUGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    np.frombuffer(memory, np.uint8)[touched] = 1
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return memory, {start + -start % HUGE + offset for offset in (0, HUGE)}


@on_linux
@pytest.mark.parametrize("setting", ["always [madvise] never", "always madvise [never]"])
def test_huge_pages_are_asked_only_for_new_and_filled_memory(setting, tmp_path, monkeypatch):
    (tmp_path / "setting").write_text(setting, "ascii")
    monkeypatch.setattr(pages, "_HUGE_PAGE_SETTING", tmp_path / "setting")
    asked = set()
    monkeypatch.setattr(pages, "_advise", lambda address, *_: asked.add(address))
    earlier = region(slice(None))
    huge_pages = pages.HugePages()
    filled, sparse = region(slice(None)), region(slice(None, None, 2 * mmap.PAGESIZE))
    huge_pages.look_again()
    huge_pages.gather(lambda: False)
    assert not asked
    huge_pages.gather(lambda: True)
    assert asked & (earlier[1] | filled[1] | sparse[1]) == (set() if "[n" in setting else filled[1])
