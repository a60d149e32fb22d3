"""Makes a text model of a multimodal IR's language model, which takes embeddings and no tokens."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import parameter, redirect


def for_text(language: ov.Model, embeddings: dict[str, ov.Model]) -> ov.Model:
    """``embeddings`` maps an input of ``language`` to the model that computes it from token ids."""
    tokens = parameter("input_ids", [-1, -1], np.int64)
    parameters = [tokens]
    for old in language.get_parameters():
        name, shape = old.output(0).any_name, old.get_partial_shape()
        if name in embeddings:
            (ids,), (embedded,) = embeddings[name].get_parameters(), embeddings[name].get_results()
            redirect(ids, ops.convert(tokens, ids.get_element_type()))
            old.output(0).replace(embedded.input_value(0))
        elif name == "token_type_ids":  # all zero: no token is part of an image
            redirect(old, ops.convert(ops.multiply(tokens, np.int64(0)), old.get_element_type()))
        elif name == "position_ids" and len(shape) == 3:  # M-RoPE: its axes are equal for text
            parameters.append(parameter(name, [-1, -1], np.int64))
            axes = np.zeros((shape[0].get_length(), 1, 1), np.int64)
            redirect(old, ops.add(parameters[-1], axes))
        else:
            parameters.append(old)
    return ov.Model(language.get_results(), language.get_sinks(), parameters, "text")
