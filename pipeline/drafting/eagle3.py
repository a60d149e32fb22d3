"""Reads a published EAGLE-3 head from the IR that optimum-intel exports it to."""

from typing import Any

import numpy as np

from pipeline.drafting.head_file import HeadWeights, quantised
from pipeline.errors import InvalidInput, UnsupportedModel
from pipeline.graph.draft_head import HeadShape, Tensors
from pipeline.graph.static import cause_of
from pipeline.ir.mapped import MappedFile
from pipeline.ir.nodes import constant_value, of_type
from pipeline.ir.weights import find_projections
from pipeline.sources import ModelFiles

# Our names, by those of the exporter's modules.
_MATRICES = {
    "fc": "mix",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "attended",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "lm_head": "output",
}
_NORMS = {
    "input_layernorm": "embedding_norm",
    "hidden_norm": "hidden_norm",
    "post_attention_layernorm": "mlp_norm",
    "norm": "final_norm",
}
_WINDOW = 512


def is_eagle3(config: dict[str, Any]) -> bool:
    return "eagle3" in str(config.get("architectures")).lower()


def read(files: ModelFiles, layers: int) -> HeadWeights:
    """For a model with so many layers, of which it reads an early, a middle and a late one."""
    config = files.config
    usual = (min(2, layers - 1), layers // 2, max(layers - 3, 0))
    try:
        shape = HeadShape(
            config["hidden_size"],
            layers,
            config["vocab_size"],
            tuple(
                (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids", usual)
            ),
            config["num_attention_heads"],
            config["num_key_value_heads"],
            config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            _WINDOW,
            config["rms_norm_eps"],
            is_eagle3=True,
        )
        head = HeadWeights(shape, _tensors(files))
        head.check(files.name)
    except (InvalidInput, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModel(
            f"{files.name} is not an EAGLE-3 head of a kind that runs here: {cause_of(error)}"
        ) from error
    return head


def _tensors(files: ModelFiles) -> Tensors:
    mapped = MappedFile(files.weights)
    model, tensors = mapped.read_model(files.graph), Tensors()
    nodes = model.get_ordered_ops()
    for projection in find_projections(nodes):
        if name := _MATRICES.get(_module(projection.node.get_friendly_name())):
            tensors |= quantised(name, projection.rows, np.arange(projection.stored.shape[0]))
    for node in of_type(nodes, "Multiply", "MatMul"):
        module = _module(node.get_friendly_name())
        if module in _NORMS or (module, node.get_type_name()) == ("rotary_emb", "MatMul"):
            for value in map(constant_value, node.input_values()):
                if value is not None and value.size > 1:
                    tensors[_NORMS.get(module, "frequencies")] = value.ravel().astype(np.float32)
    # d2t holds, for each of the head's token ids, the offset to the model's id.
    offsets = np.asarray(constant_value(model.output("d2t").get_node().input_value(0)))
    return tensors | {"token_ids": (offsets + np.arange(len(offsets))).astype(np.int32)}


def _module(node_name: str) -> str:
    """``q_proj``, of ``__module.model.midlayer.self_attn.q_proj/aten::linear/MatMul``."""
    return node_name.partition("/")[0].rpartition(".")[2]
