"""Stores a graph without the weights that its IR already holds, and reads it over mapped files."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.core import CORE
from pipeline.errors import ModelUnavailable
from pipeline.ir.nodes import of_type, redirect

_REFERENCE = "weights@"  # names an input that stands for the weights at an offset
_WORTH_A_REFERENCE = 1 << 14  # bytes


class MappedFile:
    """An IR's weights file, mapped read-only.

    It must outlive every model that is read over it, and whatever is compiled from those.
    """

    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            # An empty file cannot be mapped, so a page of zeros stands in for it.
            source = (stream.fileno(), 0) if file.stat().st_size else (-1, 1)
            self._mapping = mmap.mmap(*source, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._file, self._stamp = file, self._stamp_now()
        self._bytes = np.frombuffer(self._mapping, np.uint8)

    def check_unchanged(self) -> None:
        """Raises if the file was overwritten. Deleting or replacing it leaves the mapping valid."""
        if self._stamp_now() != self._stamp:
            raise ModelUnavailable(f"{self._file} has changed while it was in use. Start again.")

    def read_model(self, graph: Path) -> ov.Model:
        """Reads an IR's XML, with this file as its weights."""
        return CORE.read_model(graph.read_bytes(), self._tensor(0, [len(self._bytes)], ov.Type.u8))

    def release_pages(self) -> None:
        """Takes this mapping's pages out of the resident set, until they are read again.

        The plugin reads a weight once, to pack it. Windows trims such pages by itself.
        """
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def refer(self, model: ov.Model) -> None:
        """Replaces the large constants that lie in this file with references to it."""
        references: list[ov.Node] = []
        for node in of_type(model.get_ops(), "Constant"):
            if node.get_byte_size() >= _WORTH_A_REFERENCE:
                offset = node.get_data().ctypes.data - self._bytes.ctypes.data
                if 0 <= offset < len(self._bytes):
                    name = f"{_REFERENCE}{offset}@{len(references)}"
                    references.append(ops.parameter(node.shape, node.get_element_type(), name=name))
                    redirect(node, references[-1])
        model.add_parameters(references)

    def resolve(self, model: ov.Model) -> None:
        """Undoes ``refer``."""
        for node in model.get_parameters():
            if (name := node.get_friendly_name()).startswith(_REFERENCE):
                tensor = self._tensor(int(name.split("@")[1]), node.shape, node.get_element_type())
                redirect(node, ov.op.Constant(tensor, shared_memory=True))
                model.remove_parameter(node)

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _tensor(self, offset: int, shape: list[int], element: ov.Type) -> ov.Tensor:
        size = (int(np.prod(shape)) * element.bitwidth + 7) // 8
        return ov.Tensor(self._bytes[offset : offset + size], shape, element)
