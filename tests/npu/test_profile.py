"""What the profile asks of the plugin, by stage and by what the driver reports."""

from dataclasses import replace

import pytest

from pipeline.config import Config
from pipeline.device.memory import Memory
from pipeline.device.npu import Npu, npu_profile
from pipeline.device.shapes import choose_shapes
from pipeline.graph.static import Graphs
from pipeline.store import Store
from tests.npu.helpers import files_of

ROLES = ("prefill", "decode", "head")


@pytest.fixture(scope="module")
def graphs(tiny):
    profile = npu_profile(Npu(), {})
    return Graphs.of(files_of(tiny("llama", "int8").ir, profile), profile.form, "fp16", Store())


@pytest.mark.parametrize("role", ROLES)
def test_nothing_goes_to_the_cpu_unseen(graphs, role):
    profile = npu_profile(Npu(), {})
    properties = profile.properties(role, graphs.geometry)
    assert (properties["NPUW_DEVICES"], properties["NPUW_FALLBACK_EXEC"]) == ("NPU", "NO")
    assert profile.label == "NPU"
    assert npu_profile(Npu(), {"NPUW_DEVICES": "NPU,CPU"}).label.startswith("NPU or CPU")


@pytest.mark.parametrize(
    ("platform", "tiles", "ending"),
    [
        ("3720", None, "RMSNorm"),
        ("4000", "6", "level=3"),
        ("5010", "6", "RMSNorm"),
        ("6010", None, "latency"),
    ],
)
def test_each_platform_gets_its_options(graphs, platform, tiles, ending):
    found = npu_profile(Npu(platform=platform, tiles=6), {}).properties("decode", graphs.geometry)
    assert found.get("NPU_TILES") == tiles
    assert found["NPU_COMPILATION_MODE_PARAMS"].endswith(ending)


@pytest.mark.parametrize(
    ("wanted", "windows"),
    [(None, (1024, 4096, 16384)), (2000, (1024, 2048)), (50_000, (1024, 4096, 50_048))],
)
def test_there_are_at_most_three_windows(graphs, wanted, windows):
    graphs = replace(
        graphs, geometry=replace(graphs.geometry, trained_positions=2**17, max_positions=2**17)
    )
    profile, memory = npu_profile(Npu(), {}, wanted), Memory(32 << 30, 16 << 30)
    assert choose_shapes(graphs, profile, Config("", max_context=wanted), memory).windows == windows
