"""What the profile asks of the plugin, by stage and by what the driver reports."""

from dataclasses import replace

import pytest

from pipeline.config import Config
from pipeline.device.memory import Memory
from pipeline.device.npu import Npu, npu_profile
from pipeline.device.shapes import choose_shapes
from pipeline.graph.static import Graphs, Shape
from pipeline.ir.weights import WeightFormat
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
    [
        (None, (1024, 2048, 4096, 8192, 16384)),
        (2000, (1024, 2048)),
        (50_000, (1024, 2048, 4096, 8192, 16384, 32768, 50_048)),
    ],
)
def test_windows_double(graphs, wanted, windows):
    assert shapes_for(graphs, max_context=wanted).windows == windows


@pytest.mark.parametrize("options", [{}, {"speculate": False}, {"prefill_rows": 100}])
def test_every_model_attends_over_a_multiple_of_64(graphs, options):
    shapes = shapes_for(graphs, max_context=5000, **options)
    for window in shapes.windows:
        assert all(shape.slots % 64 == 0 for shape in shapes.models(window))
        assert shapes.models(window)[0].past == shapes.cache_slots(window) >= window


def test_the_first_window_has_no_wide_model_to_wait_for(graphs):
    shapes = shapes_for(graphs)
    assert shapes.models(1024) == [Shape(8, 1152), Shape(128, 1152)]
    assert Shape(1024, 2176) in shapes.models(2048)


@pytest.mark.parametrize(("platform", "taken"), [("3720", False), ("4000", True), ("5010", True)])
def test_nf4_is_taken_from_lunar_lake_on(platform, taken):
    formats = npu_profile(Npu(platform=platform), {}).weight_formats
    assert (WeightFormat("nf4", quantised=True) in formats) == taken


def shapes_for(graphs, **options):
    geometry = replace(graphs.geometry, trained_positions=2**17, max_positions=2**17)
    profile, memory = npu_profile(Npu(), {}), Memory(32 << 30, 16 << 30)
    return choose_shapes(replace(graphs, geometry=geometry), profile, Config("", **options), memory)
