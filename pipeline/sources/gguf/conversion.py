"""The work of the child process that converts a GGUF file. It needs no torch."""

import gc
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import openvino as ov
from openvino.frontend import FrontEndManager

from pipeline.errors import InvalidInput
from pipeline.ir.weights import WeightFormat, find_projections, find_tables
from pipeline.sources import files
from pipeline.sources.checkpoint import choose_int4_group
from pipeline.sources.gguf.graph import as_exported
from pipeline.sources.gguf.names import LAYERS_PER_CHANNEL
from pipeline.sources.gguf.reading import GgufModel
from pipeline.sources.gguf.vocabulary import write_text_files
from pipeline.sources.gguf.weights import convert_weights

_PER_CHANNEL = WeightFormat("int8", quantised=True)
_Q8_0 = WeightFormat("int8", quantised=True, group=32)


def convert(
    name: str, parts: Sequence[str], output: str, weights: str | None, int4_groups: Sequence[int]
) -> None:
    """Writes an IR with its text files. Without ``weights`` it stays close to the file's own."""
    model, folder = GgufModel(name, list(map(Path, parts))), Path(output)
    write_text_files(model, folder)
    (scratch := folder / "scratch").mkdir()
    _write_graph(model, folder, scratch, weights, int4_groups)
    gc.collect()  # Windows cannot remove a file that is still mapped
    shutil.rmtree(scratch)


def _write_graph(
    model: GgufModel, folder: Path, scratch: Path, weights: str | None, int4_groups: Sequence[int]
) -> None:
    os.environ["OV_GGUF_Q4_K_ZP_F16"] = "1"  # or it would round Q4_K's offsets
    manager = FrontEndManager()
    front_end = manager.load_by_framework("gguf")
    graph = as_exported(front_end.convert(front_end.load(str(model.as_one_file(scratch)))), model)
    config = {
        "model_type": model.architecture,
        "vocab_size": find_tables(graph.get_ops())[0].stored.shape[0],
        "max_position_embeddings": model.setting("context_length"),
    }
    (folder / files.CONFIG).write_text(json.dumps(config), "utf-8")
    if wanted := _formats(model, graph, weights, int4_groups):
        convert_weights(graph, *wanted, scratch)
    ov.save_model(graph, folder / files.GRAPH, compress_to_fp16=False)


def _formats(
    model: GgufModel, graph: ov.Model, weights: str | None, int4_groups: Sequence[int]
) -> tuple[WeightFormat, WeightFormat] | None:
    """For the layers, and for the embeddings and the head."""
    if weights == "fp16":
        return WeightFormat("fp16"), WeightFormat("fp16")
    if weights == "int4":
        widths = {p.node.get_input_shape(1)[1] for p in find_projections(graph.get_ops())}
        group, objection = choose_int4_group(widths, int4_groups)
        if group is None:
            raise InvalidInput(f"{model.name} cannot be converted: {objection} Choose int8.")
        return WeightFormat("int4", quantised=True, group=group), _PER_CHANNEL
    # One scale for each channel is the fastest, and adds next to nothing to four bits' own error.
    if weights == "int8" or model.is_coarse:
        return _PER_CHANNEL, _PER_CHANNEL
    if not model.is_quantised:
        return None
    return _PER_CHANNEL if weights == LAYERS_PER_CHANNEL else _Q8_0, _Q8_0
