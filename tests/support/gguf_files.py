"""GGUF files of the tiny checkpoints."""

import gguf
import numpy as np
from llm_bench.gguf_writer import write, writer_for


def as_fp32(name, matrix):
    return matrix, None


def as_type(type_name):
    """For the types that the gguf package can write."""
    kind = gguf.GGMLQuantizationType[type_name]
    return lambda name, matrix: (gguf.quants.quantize(matrix, kind), kind)


def random_blocks(type_name, shape):
    """Of any type. Every pair of bytes is a small fp16, so that every scale is."""
    kind = gguf.GGMLQuantizationType[type_name]
    random = np.random.default_rng(int(kind))
    blocks = random.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    blocks[:, 1::2] = blocks[:, 1::2] % 16 + 0x11
    if type_name.endswith("_K"):  # the front end drops the offset of a group whose scale is 0
        blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[:, :16] |= 1
    return blocks, kind


def written(checkpoint, file, encode=as_fp32, edit=None, tensors_per_file=0):
    writer = writer_for(checkpoint, file, encode, tensors_per_file)
    if edit:
        edit(writer)
    write(writer)
    return file
