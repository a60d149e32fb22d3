"""Whatever the rewrite would get wrong is refused, by name."""

import json
import shutil

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from openvino.op.util import Variable, VariableInfo

from pipeline import StaticLLMPipeline, UnsupportedModel
from pipeline.device import bring_up
from pipeline.ir.nodes import floats, parameter
from tests.engine.variants import edited, nodes, rewire

SDPA = "ScaledDotProductAttention"

LONG_ROPE = {"rope_type": "longrope", "long_factor": [2], "original_max_position_embeddings": 64}


def first_query(model):
    return nodes(model, SDPA)[0].input_value(0)


def scale_positions_by_length(model):
    positions = model.input("position_ids")
    length = ops.convert(ops.reduce_max(ops.convert(positions, "i32"), [0, 1]), "f32")
    for sine in nodes(model, "Sin"):
        rewire(sine.input_value(0), lambda angles: ops.divide(angles, length))


def add_recurrent_state(model):
    info = VariableInfo()
    info.data_shape, info.data_type, info.variable_id = ov.PartialShape([1, 1]), ov.Type.f32, "sum"
    variable = Variable(info)
    state = ops.read_value(floats([[0]]), variable)
    rewire(first_query(model), lambda query: ops.add(query, state))
    model.add_variables([variable])
    model.add_sinks([ops.assign(ops.add(state, floats(1)), variable)])


def leave_a_dimension_open(model):
    def shifted(query):
        found = ops.convert(ops.non_zero(query), "f32")
        return ops.add(query, ops.reduce_mean(found, [0, 1]))

    rewire(first_query(model), shifted)


def add_input(name):
    def edit(model):
        extra = parameter(name, [1], np.float32)
        rewire(first_query(model), lambda query: ops.add(query, extra))
        model.add_parameters([extra])

    return edit


def unfuse(count):
    def edit(model):
        for node in nodes(model, SDPA)[:count]:
            query, key, value, mask = node.input_values()[:4]
            weights = ops.softmax(ops.add(ops.matmul(query, key, False, True), mask), 3)
            node.output(0).replace(ops.matmul(weights, value, False, False).output(0))

    return edit


def let_tokens_look_ahead(model):
    rewire(nodes(model, SDPA)[0].input_value(3), lambda mask: ops.maximum(mask, floats(0)))


def favour_every_other_slot(model):
    def biased(mask):
        slots = ops.cum_sum(ops.add(ops.multiply(mask, floats(0)), floats(1)), np.int32(3))
        return ops.add(mask, ops.floor_mod(slots, floats(2)))

    rewire(nodes(model, SDPA)[0].input_value(3), biased)


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        (scale_positions_by_length, "position scaling changes with the length"),
        (add_recurrent_state, "recurrent state"),
        (leave_a_dimension_open, "leaves a dimension open"),
        (add_input("encoder_hidden_states"), "encoder-decoder"),
        (add_input("pixel_values"), "pixel_values"),
        (unfuse(2), "matched nothing"),
        (unfuse(1), "1 of the model's 2 layers"),
        (let_tokens_look_ahead, "neither causal nor a sliding window"),
        (favour_every_other_slot, "a bias other than ALiBi"),
    ],
)
def test_an_edited_ir_is_refused(tiny, tmp_path, edit, part):
    with pytest.raises(UnsupportedModel, match=part):
        StaticLLMPipeline(edited(tiny("llama").ir, tmp_path, edit), "CPU")


@pytest.mark.parametrize(
    ("family", "part"),
    [("lfm2", "recurrent state"), ("gpt-oss", "a mixture of experts"), ("bloom", "ALiBi")],
)
def test_what_the_npu_cannot_run_goes_to_the_cpu_before_any_compile(
    tiny, monkeypatch, family, part
):
    monkeypatch.delattr(bring_up, "Compiler")
    options = {"properties": {"NPUW_DEVICES": "CPU"}}
    llm = StaticLLMPipeline(tiny(family).ir, "auto", **options)
    assert (llm.device, part in llm.device_reason) == ("CPU", True)
    with pytest.raises(UnsupportedModel, match=part):
        StaticLLMPipeline(tiny(family).ir, "NPU", **options)


@pytest.mark.parametrize(("device", "properties"), [("CPU", {}), ("NPU", {"NPUW_DEVICES": "CPU"})])
def test_a_new_export_that_is_refused_does_not_stay(
    tiny, tmp_path, monkeypatch, device, properties
):
    def export(name, source, output, *settings):
        shutil.copytree(frozen, output, dirs_exist_ok=True)

    frozen = with_config(tiny("llama").ir, tmp_path, rope_parameters=LONG_ROPE)
    monkeypatch.setattr("pipeline.sources.child.run", export)
    cache = tmp_path / "cache"
    with pytest.raises(UnsupportedModel, match="LongRoPE"):
        StaticLLMPipeline(tiny("llama").checkpoint, device, cache_dir=cache, properties=properties)
    assert list(cache.rglob("*.bin")) == []


def with_config(ir, folder, **changes):
    config = shutil.copytree(ir, folder / "ir") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | changes), "utf-8")
    return config.parent


def test_an_export_that_froze_its_rope_switch_is_refused(tiny, tmp_path):
    with pytest.raises(UnsupportedModel, match="LongRoPE"):
        StaticLLMPipeline(with_config(tiny("llama").ir, tmp_path, rope_parameters=LONG_ROPE), "CPU")


def test_an_export_that_lost_its_sliding_window_stops_where_it_would_matter(tiny, tmp_path):
    llm = StaticLLMPipeline(with_config(tiny("llama").ir, tmp_path, sliding_window=100), "CPU")
    assert llm.max_context == 100
