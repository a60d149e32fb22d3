"""What a pipeline asks of the system's memory, and what it gives back."""

import gc
import subprocess
import sys

import psutil
import pytest

from pipeline.device.cpu import cpu_profile
from pipeline.device.memory import mapped_zeros, release_heap
from pipeline.sources import obtain
from pipeline.store import Store
from pipeline.text.tokenizer import Tokenizer
from tests.engine.helpers import load
from tests.support.recipes import PROJECT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read Linux's accounts")

HEAVY = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 12}
MEASURED = """
import sys, psutil
from pipeline import StaticLLMPipeline
from pipeline.device.memory import release_heap
rows = {"prefill_rows": 8, "decode_rows": int(sys.argv[3])}
def used():
    release_heap()
    return psutil.Process().memory_info().rss
StaticLLMPipeline(sys.argv[1], "CPU", **rows).generate([5] * 20, max_new_tokens=3)
before, llm = used(), StaticLLMPipeline(sys.argv[2], "CPU", **rows)
llm.generate([5] * 20, max_new_tokens=3)
running = used()
llm.close()
print(running - before, used() - before)
"""


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.slow
def test_the_weights_are_held_once_and_given_back(tiny, weights):
    small, heavy = tiny("llama", weights).ir, tiny("llama", weights, **HEAVY).ir
    size = (heavy / "openvino_model.bin").stat().st_size
    for folder in (small, heavy):  # checking one loads a library, which is not what is measured
        Tokenizer(obtain(folder, weights=None, int4_groups=(), store=Store()), Store())

    def measured(decode_rows):
        command = [sys.executable, "-c", MEASURED, small, heavy, str(decode_rows)]
        return map(int, subprocess.check_output(command, cwd=PROJECT).split())

    (one_graph, _), (two_graphs, closed) = measured(8), measured(1)
    assert size < one_graph < 1.5 * size + 40e6  # a second copy would add all of size
    assert closed < 0.2 * size + 10e6
    # The plugin's floating-point kernels pack int4 in one way for up to 4 rows, and another beyond.
    copies = 2 if weights == "int4" and not cpu_profile({}).form.vnni_formats else 1
    assert two_graphs - one_graph < (copies - 0.5) * size


def test_closing_lets_go_of_every_file(tiny, tmp_path):
    def mapped():
        return [file for file in psutil.Process().memory_maps() if str(tmp_path) in file.path]

    with load(tiny("llama", "int4").ir, cache_dir=tmp_path) as llm:
        llm.generate([5, 6], max_new_tokens=3)
        assert any("segment" in file.path for file in mapped())
    gc.collect()
    assert not any("graphs" in file.path for file in mapped())


def test_a_cache_takes_memory_only_as_it_fills():
    before = psutil.Process().memory_info().rss
    array = mapped_zeros((100, 1 << 20), "float16")
    array[:10] = 1
    assert 15e6 < psutil.Process().memory_info().rss - before < 30e6


def test_freed_blocks_leave_the_resident_set():
    blocks = [bytearray(b"\1" * 100_000) for _ in range(1000)]
    del blocks[::2]  # holes, which the allocator cannot give back by shrinking its heap
    before = psutil.Process().memory_info().rss
    release_heap()
    assert before - psutil.Process().memory_info().rss > 40e6
