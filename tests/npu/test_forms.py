"""What the plugin makes of our graphs, beside what it makes of Intel's own pipeline."""

import pytest

from pipeline.core import CORE
from pipeline.device.npu import Npu, npu_profile
from pipeline.graph.static import BODY, Graphs, Shape
from pipeline.store import Store
from tests.npu.helpers import ON_CPU, files_of
from tests.npu.parts import parts_of

pytestmark = pytest.mark.slow

PROFILE = npu_profile(Npu(), ON_CPU)
VOCABULARY, LAYERS = 520, 6  # no other dimension has that size; five layers are the least that fold
WIDE = 2048  # the least that the plugin looks up on the host
DECODE, PREFILL = Shape(1, 1152), Shape(1024, 2048)  # as in Intel's, for prompts of 2,048 tokens
# With these, Intel's prefill has attention as a part of its own, wherever the plugin knows it.
ATTENTION_APART = {
    "NPUW_ONLINE_PIPELINE": "REP",
    "NPUW_ONLINE_ISOLATE": "ATTN",
    "NPUW_ONLINE_KEEP_BLOCK_SIZE": "4",
}


def model_of(tiny, weights="int8", hidden_size=WIDE):
    sizes = {"hidden_size": hidden_size, "head_dim": 16, "num_hidden_layers": LAYERS}
    return tiny("llama", weights, **sizes, vocab_size=VOCABULARY).ir


def ours(model, shape, extra=None):
    graphs = Graphs.of(files_of(model, PROFILE), PROFILE.form, "fp16", Store())
    properties = PROFILE.properties("decode" if shape == DECODE else "prefill", graphs.geometry)
    pinned = graphs.pin(CORE.read_model(graphs.graph(BODY)), shape)
    properties |= extra or {}
    return parts_of(lambda more: CORE.compile_model(pinned, "NPU", properties | more))


def looks_up_on_host(parts, rows):
    """The part that names the table is handed the rows, and takes none from it."""
    (part,) = (p for p in parts if any(shape == (VOCABULARY, WIDE) for _, shape in p.inputs))
    return ("f16", (1, rows, WIDE)) in part.inputs and not part.shapes_of("Gather")


def expansions(parts):
    return [each for part in parts for each in part.operations if VOCABULARY in each[1]]


def attention(parts, shape):
    """The joined keys and values, and the scores, of each part that has a softmax of this shape."""
    return {
        (frozenset(part.shapes_of("Concatenation")), *part.shapes_of("Softmax"))
        for part in parts
        if any(scores[2:] == (shape.rows, shape.slots) for scores in part.shapes_of("Softmax"))
    }


def matrix_products(part):
    return len(part.shapes_of("MatMul") + part.shapes_of("FullyConnected"))


@pytest.mark.parametrize("shape", [DECODE, PREFILL], ids=str)
def test_the_lookup_is_on_the_host_and_the_layers_fold(tiny, shape):
    parts = ours(model_of(tiny), shape)
    assert looks_up_on_host(parts, shape.rows)
    assert expansions(parts) == []
    assert ("u8", (VOCABULARY, WIDE)) in [each for part in parts for each in part.inputs]
    assert sum(len(part.shapes_of("Softmax")) for part in parts) <= 2 < LAYERS


@pytest.mark.parametrize("weights", ["int8", "fp16"])
def test_a_narrow_table_reaches_the_device_decompressed(tiny, weights):
    parts = ours(model_of(tiny, weights, hidden_size=64), DECODE)
    (part,) = (part for part in parts if part.shapes_of("Gather"))
    # With no scales, in the device's own type. Only the CPU, which stands in here, converts it.
    assert [each for each in part.inputs if VOCABULARY in each[1]] == [("f16", (VOCABULARY, 64))]


def test_the_plugin_knows_our_attention(tiny):
    parts = ours(model_of(tiny), PREFILL, ATTENTION_APART)
    (part,) = (part for part in parts if part.shapes_of("Softmax"))
    assert (matrix_products(part), len(part.shapes_of("Concatenation"))) == (2, 2)


def test_intels_pipeline_has_the_same_forms(tiny):
    import openvino_genai as genai

    model, options = model_of(tiny), ON_CPU | {"MAX_PROMPT_LEN": 2048}
    intels = parts_of(lambda more: genai.LLMPipeline(str(model), "NPU", **options, **more))
    with_table = [
        p for p in intels if {("i64", (1, 1)), ("f16", (VOCABULARY, WIDE))} <= {*p.inputs}
    ]
    assert looks_up_on_host(with_table[:1], DECODE.rows)
    assert set() < attention(ours(model, DECODE), DECODE) <= attention(intels, DECODE)
    apart = attention(ours(model, PREFILL, ATTENTION_APART), PREFILL)
    assert len(apart) == 1
    assert apart == attention(intels, PREFILL)


def test_the_check_of_the_lookup_can_fail(tiny):
    parts = ours(model_of(tiny), DECODE, {"NPUW_HOST_GATHER": "NO"})
    assert not looks_up_on_host(parts, DECODE.rows)
