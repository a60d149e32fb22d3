"""Checks on a ready IR that need only its XML, and so take milliseconds."""

import re
from collections import Counter
from pathlib import Path

from pipeline.errors import InvalidInput

_EXTENT = re.compile(rb' offset="(\d+)" size="(\d+)"')
_MATRIX = re.compile(rb'element_type="(\w+)" shape="\d+,[^"]*" offset="\d+" size="(\d+)"')
_FORMATS = {"i4": "int4", "u4": "int4", "i8": "int8", "u8": "int8", "f16": "fp16", "f32": "fp32"}


def is_whole(graph: Path) -> bool:
    """False after an interrupted copy, or a clone that has Git LFS pointers for files."""
    weights = graph.with_suffix(".bin")
    if not (graph.is_file() and weights.is_file()):
        return False
    xml = graph.read_bytes()
    needed = max((int(offset) + int(size) for offset, size in _EXTENT.findall(xml)), default=0)
    return b"</net>" in xml[-64:] and weights.stat().st_size >= needed


def check_weights(name: str, graph: Path, weights: str | None) -> None:
    if weights and weights != (actual := weight_format(graph)):
        raise InvalidInput(
            f"{name} is a ready IR with {actual} weights, so it cannot run as {weights}. Leave "
            "out the weights option, or give the original checkpoint to export it that way."
        )


def weight_format(graph: Path) -> str:
    sizes: Counter[str] = Counter()
    for element_type, size in _MATRIX.findall(graph.read_bytes()):
        sizes[_FORMATS.get(element_type.decode(), element_type.decode())] += int(size)
    if "int4" in sizes:  # its int8 embeddings can be the larger part
        return "int4"
    return max(sizes, key=sizes.__getitem__, default="no")
