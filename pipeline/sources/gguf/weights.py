"""Brings a GGUF file's many types of weights to one that OpenVINO has fast kernels for."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.ir.nodes import reshape
from pipeline.ir.weights import Projection, WeightFormat, find_projections, find_tables, packed

_CHUNK = 1 << 19  # weights that fit a core's cache
_THREADS = 4


def convert_weights(
    model: ov.Model, layers: WeightFormat, ends: WeightFormat, scratch: Path
) -> None:
    """``ends`` is for the embeddings and the head."""
    nodes = model.get_ordered_ops()
    *projections, head = find_projections(nodes)
    readers = [
        *((p, layers) for p in projections),
        *((p, ends) for p in (head, *find_tables(nodes))),
    ]
    # The head may share the embeddings' weights.
    jobs = {reader.stored.get_name(): (reader, wanted, scratch) for reader, wanted in readers}
    with ThreadPoolExecutor(_THREADS) as pool:
        converted = dict(
            zip(jobs, pool.map(lambda job: _converted(*job), jobs.values()), strict=True)
        )
    for reader, _ in readers:
        weights = _decompressed(*converted[reader.stored.get_name()])
        port = 0 if reader.node.get_type_name() == "Gather" else 1
        reader.node.input(port).replace_source_output(weights.output(0))


def _converted(
    weights: Projection, wanted: WeightFormat, scratch: Path
) -> tuple[ov.Node, ov.Node | None]:
    """The values and their scales."""
    if weights.format == wanted:
        return weights.stored, weights.scale
    count, *inputs = weights.stored.shape
    width = int(np.prod(inputs))
    group = wanted.group if wanted.group and width % wanted.group == 0 else width
    shape = (count, width // group, group) if group < width else (count, width)
    values = _on_disk(shape, np.int8 if wanted.quantised else np.float16, scratch)
    scales = np.empty((*shape[:-1], 1), np.float16)
    for ids in np.array_split(np.arange(count), min(count, count * width // _CHUNK + 1)):
        rows, span = weights.rows(ids).reshape(-1, *shape[1:]), slice(ids[0], ids[-1] + 1)
        if wanted.quantised:
            scales[span] = _scales(rows, wanted)
            rows /= scales[span].astype(np.float32)
            np.rint(rows, out=rows).clip(*(-8, 7) if wanted.dtype == "int4" else (-127, 127), rows)
        values[span] = rows
    if wanted.dtype == "int4":
        return packed(values, ov.Type.i4), ops.constant(scales)
    stored = ov.op.Constant(values, shared_memory=True)
    return stored, ops.constant(scales) if wanted.quantised else None


def _scales(rows: np.ndarray, wanted: WeightFormat) -> np.ndarray:
    least, most = rows.min(-1, keepdims=True), rows.max(-1, keepdims=True)
    largest = np.where(most > -least, most, least)
    # In int4 the largest weight maps to -8, whatever its sign, so a scale may be negative.
    scales = (largest / -8 if wanted.dtype == "int4" else np.abs(largest) / 127).astype(np.float16)
    return np.where(scales == 0, np.finfo(np.float16).smallest_subnormal, scales)


def _decompressed(stored: ov.Node, scale: ov.Node | None) -> ov.Node:
    """Dequantises in the exporter's pattern, which is what the NPU's plugin matches."""
    weights = stored if scale is None else ops.multiply(ops.convert(stored, "f16"), scale)
    weights = reshape(weights, stored.shape[0], -1) if len(stored.shape) == 3 else weights
    return ops.convert(weights, "f32")


def _on_disk(shape: tuple[int, ...], dtype: type, scratch: Path) -> np.ndarray:
    """An array backed by a temporary file, so that memory need not hold the model twice."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
