"""Compiles for the NPU with no device. Only OpenVINO's Windows wheel includes the compiler."""

import sys

import pytest

from pipeline.config import Config
from pipeline.device.compiler import Compiler
from pipeline.device.memory import Memory
from pipeline.device.npu import Npu, npu_profile
from pipeline.device.shapes import choose_shapes
from pipeline.graph.static import Graphs, Shape
from pipeline.store import Store
from tests.npu.helpers import files_of

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs the NPU's compiler")

FOLDING = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 512}


@pytest.mark.parametrize(("platform", "tiles"), [("3720", 2), ("4000", 6)])
@pytest.mark.parametrize(
    ("family", "weights", "kv"),
    [("llama", "int4", "fp16"), ("llama", "int8", "int8"), ("gemma3", "int8", "fp16")],
)
def test_every_shape_compiles(tiny, platform, tiles, family, weights, kv):
    offline = {
        "NPU_COMPILER_TYPE": "PLUGIN",
        "NPU_PLATFORM": platform,
        "NPUW_WEIGHTS_BANK_ALLOC": "CPU",  # there is no device to hold the weights
    }
    profile = npu_profile(Npu(platform=platform, tiles=tiles), offline)
    config, store = Config(tiny(family, weights, **FOLDING).ir, kv=kv, max_context=1024), Store()
    graphs = Graphs.of(files_of(config.model, profile), profile.form, kv, store)
    shapes = choose_shapes(graphs, profile, config, Memory.now())
    compiler = Compiler(family, graphs, profile, store, shapes)
    blobs = list(map(compiler.compile, [Shape(shapes.decode_rows), *shapes.models(1024)]))
    assert len(blobs) == 3
    assert all(b"\x7fELF" in blob.read_bytes() for blob in blobs)  # the compiler's own format
