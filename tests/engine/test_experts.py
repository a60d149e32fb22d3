"""A mixture of experts reads only the experts that a token has chosen, and stays compressed."""

import numpy as np
import pytest

from pipeline.core import CORE
from pipeline.device.stages import Stage
from pipeline.graph.segments import pin_rows
from pipeline.graph.static import segment_name
from tests.engine.helpers import TOLERANCE, engine_of, load, random_ids
from tests.engine.invariance import check_every_position
from tests.engine.variants import unlisted
from tests.support.plain_openvino import plain_logits
from tests.support.recipes import RECIPES

IDS = random_ids(70)
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "weights"), [("granite4", "int4"), ("gpt-oss", "int8"), ("qwen3_moe", "int4")]
)
@pytest.mark.slow
def test_experts_are_gathered_compressed_and_exact(tiny, family, weights):
    if family in RECIPES:
        ir = tiny(family, weights).ir
    else:
        ir = unlisted(family, weights, **RECIPES["qwen3"].tiny | QWEN).ir
    llm = load(ir, properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0})
    errors = np.abs(llm.logits(IDS) - plain_logits(ir, IDS)).max(axis=1)
    assert np.quantile(errors, 0.9) < 1.5 * TOLERANCE  # a near tie may pick another expert
    check_every_position(llm, IDS)

    executor = engine_of(llm).executor
    stage = Stage(executor.graphs, executor.weights)
    last = pin_rows(stage.read(segment_name(len(executor.graphs.geometry.mixers))), 4)
    running = CORE.compile_model(
        last, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    ).get_runtime_model()
    gathered = [n for n in running.get_ops() if n.rt_info["layerType"] == "GatherMatmul"]
    assert len(gathered) >= 2
    assert {node.get_input_element_type(1).bitwidth for node in gathered} == {int(weights[-1])}
