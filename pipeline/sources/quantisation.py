"""Compresses an exported model's weights: symmetric, and every layer alike, as the NPU needs."""

import gc
from collections import defaultdict
from pathlib import Path

import nncf
import numpy as np
import openvino as ov
from tqdm import tqdm

from pipeline.core import CORE
from pipeline.ir.mapped import MappedFile
from pipeline.ir.nodes import of_type, redirect, upstream
from pipeline.ir.weights import Projection, find_projections, packed
from pipeline.sources.calibration import record_inputs
from pipeline.sources.gptq import round_to_int4


def quantise(graph: Path, target: Path, int4_group: int | None) -> None:
    """Embeddings, the head and the routers of experts are int8 in any case."""
    if int4_group is None:
        model = _int8(CORE.read_model(graph))
    else:
        model = _on_disk(
            _nearest_int4(CORE.read_model(graph), int4_group), target.with_stem("int4")
        )
        _refit(model, graph, int4_group, target.parent)
    ov.save_model(model, target, compress_to_fp16=False)


def _int8(model: ov.Model) -> ov.Model:
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)


def _on_disk(model: ov.Model, graph: Path) -> ov.Model:
    """Saves the model and reads it back, so that its weights are mapped and can leave memory."""
    ov.save_model(model, graph, compress_to_fp16=False)
    return CORE.read_model(graph)


def _nearest_int4(model: ov.Model, group: int) -> ov.Model:
    def is_matmul(node: ov.Node) -> bool:
        return node.get_type_name() == "MatMul"

    routers = filter(is_matmul, upstream(of_type(model.get_ops(), "TopK"), stop=is_matmul))
    names = [node.get_friendly_name() for node in routers]
    model = nncf.compress_weights(
        model,
        mode=nncf.CompressWeightsMode.INT4_SYM,
        group_size=group,
        ratio=1.0,
        backup_mode=nncf.BackupMode.INT8_SYM,
        ignored_scope=nncf.IgnoredScope(names=names),
    )
    return _int8(model) if names else model


def _refit(model: ov.Model, original: Path, group: int, scratch: Path) -> None:
    """Rounds the int4 projections again with GPTQ, except experts: each sees too few tokens."""
    by_input: dict[ov.Output, list[Projection]] = defaultdict(list)
    for projection in find_projections(model.get_ordered_ops()):
        if projection.format.dtype == "int4" and projection.is_plain_matrix:
            by_input[projection.node.input_value(0)].append(projection)
    # Calibrate on an int8 copy. Plainly rounded int4 would distort the activations.
    writer = _on_disk(_int8(CORE.read_model(original)), scratch / "int8.xml")
    nodes = {node.friendly_name: node for node in writer.get_ops()}
    values = [nodes[first.node.friendly_name].input_value(0) for first, *_ in by_input.values()]
    files, emphasis = record_inputs(writer, values, original.parent, scratch)
    del writer, nodes, values
    gc.collect()
    mapped = MappedFile(original.with_suffix(".bin"))
    found = find_projections(mapped.read_model(original).get_ops())
    originals = {projection.node.friendly_name: projection for projection in found}
    pairs = list(zip(by_input.values(), files, strict=True))
    for projections, file in tqdm(pairs, "Fitting int4 weights", unit="step"):
        weights = np.concatenate([originals[p.node.friendly_name].matrix() for p in projections])
        mapped.release_pages()
        inputs = np.fromfile(file, np.float16).reshape(-1, weights.shape[1])
        file.unlink()
        whole, scales = round_to_int4(weights, inputs, emphasis, group)
        edges = np.cumsum([projection.stored.shape[0] for projection in projections])
        parts = zip(projections, np.split(whole, edges), np.split(scales, edges), strict=False)
        for projection, own_values, own_scales in parts:
            for old, new in ((projection.stored, own_values), (projection.scale, own_scales)):
                assert old is not None
                redirect(old, packed(new.reshape(old.shape), old.get_element_type()))
