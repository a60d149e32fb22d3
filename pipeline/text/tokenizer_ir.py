"""Reads the IRs that openvino-tokenizers exports: their operations, constants and strings."""

from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as ops

from pipeline.core import CORE
from pipeline.sources.ir import is_whole


class UnusableIr(Exception):
    """Says what the IR is: missing, damaged or of an unknown kind."""


def read(file: Path) -> ov.Model:
    if not is_whole(file):
        raise UnusableIr("damaged" if file.exists() else "missing")
    try:
        model = CORE.read_model(file)
    except RuntimeError as error:
        raise UnusableIr("damaged") from error
    for unpack in find(model, "StringTensorUnpack"):
        if unpack.input_value(0).get_node().get_type_name() == "Constant":
            for output, array in zip(unpack.outputs(), _unpacked(constant(unpack, 0)), strict=True):
                output.replace(ops.constant(array.copy()).output(0))
    for bpe in find(model, "BPETokenizer"):
        # Given merges of entries that it lacks, the operation corrupts the process's memory.
        if not merged_entries(bpe) <= set(strings(bpe, 5)):
            raise UnusableIr("damaged")
    return model


def merged_entries(bpe: ov.Node) -> set[bytes]:
    """Each merge's two parts, and what it makes."""
    if len(bpe.inputs()) in (14, 18):
        merges = list(zip(strings(bpe, 8), strings(bpe, 11), strict=True))
    else:
        merges = [merge.partition(b" ")[::2] for merge in strings(bpe, 8)]
    return {part for left, right in merges for part in (left, right, left + right)}


def _unpacked(packed: np.ndarray) -> list[np.ndarray]:
    """IRs from 2024 keep a list of strings in one array: their number, offsets, then bytes."""
    start = 4 * (int(packed[:4].view(np.int32)[0]) + 2)
    bounds = packed[4:start].view(np.int32)
    return [bounds[:-1], bounds[1:], packed[start:]]


def find(model: ov.Model, *types: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in types]


def only(model: ov.Model, *types: str) -> ov.Node:
    found = find(model, *types)
    if len(found) != 1:
        # Early IRs wrap SentencePiece whole, or lack the split that keeps control tokens apart.
        raise UnusableIr("too old, or of an unknown kind")
    return found[0]


def constant(node: ov.Node, index: int) -> np.ndarray:
    return node.input_value(index).get_node().get_data()


def searched_for(normalisation: ov.Node) -> bytes:
    return constant(normalisation, len(normalisation.inputs()) - 2).tobytes()


def strings(node: ov.Node, first: int) -> list[bytes]:
    begins, ends, data = (constant(node, first + index) for index in range(3))
    if (begins > ends).any() or (begins[1:] != ends[:-1]).any():
        raise UnusableIr("damaged")
    joined = data.tobytes()
    return [joined[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]


def pack(strings: list[bytes]) -> list[np.ndarray]:
    """Begins, ends and bytes: how the operations take a list of strings."""
    bounds = offsets(strings)
    return [bounds[:-1], bounds[1:], np.frombuffer(b"".join(strings), np.uint8).copy()]


def offsets(strings: list[bytes]) -> np.ndarray:
    return np.cumsum([0, *map(len, strings)], dtype=np.int32)
