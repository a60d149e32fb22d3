"""Compiles each shape of a pipeline into the disk cache, and loads it from there.

The plugin tells weights apart by the addresses that they had when they were compiled. So every
compile maps them at the same address, and blobs share them whichever process has made each.
"""

import ctypes
import io
import json
import mmap
import sys
import time
from ctypes import c_int, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path

import numpy as np
import openvino as ov

from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.profile import Profile, Role
from pipeline.device.shapes import Shapes
from pipeline.errors import DeviceUnavailable
from pipeline.graph.static import BODY, HEAD, Graphs, Shape, cause_of
from pipeline.store import Store, digest

_ADDRESSES = {BODY: 2 << 44, HEAD: 3 << 44}  # far from any address that the OS picks
_BLOB, _SECONDS = "model.blob", "seconds.json"


class DamagedBlob(DeviceUnavailable):
    """The plugin refused a blob, which has since been taken out of the cache."""


class Compiler:
    def __init__(
        self, name: str, graphs: Graphs, profile: Profile, store: Store, shapes: Shapes
    ) -> None:
        self._name, self._graphs, self._profile, self._store = name, graphs, profile, store
        self._decode_rows = shapes.decode_rows
        self._read: dict[str, tuple[ov.Model, int]] = {}  # with the address of its weights
        for device, properties in profile.helpers.items():
            CORE.set_property(device, properties)

    def find(self, shape: Shape) -> Path | None:
        """Its blob, if the cache has it."""
        folder = self._store.find("compiled", self.key(shape))
        return folder / _BLOB if folder else None

    def compile(self, shape: Shape) -> Path:
        """For a child process: the compiler can abort, and the weights stay mapped."""
        label = f"{self._name}: {self._profile.label}, {shape}"
        build = partial(self._build, shape)
        return self._store.fetch("compiled", self.key(shape), build, label=label) / _BLOB

    def load(self, shape: Shape) -> ov.CompiledModel:
        try:
            if (blob := self.find(shape)) is None:
                raise RuntimeError("it is no longer in the cache")
            # Read, not mapped: Windows could not delete a damaged blob while it was mapped.
            return CORE.import_model(blob.read_bytes(), self._profile.device, self._options(shape))
        except (RuntimeError, FileNotFoundError) as error:
            self._store.forget("compiled", self.key(shape))
            raise DamagedBlob(
                f"The {self._profile.label} cannot load the compiled model for {shape}: "
                f"{cause_of(error)}"
            ) from error

    def seconds(self, shape: Shape) -> float | None:
        """How long it took to compile."""
        blob = self.find(shape)
        return json.loads(blob.with_name(_SECONDS).read_bytes()) if blob else None

    def properties(self, shape: Shape) -> Properties:
        role: Role = "decode" if shape.rows == self._decode_rows else "prefill"
        return self._profile.properties(
            "head" if shape.part == HEAD else role, self._graphs.geometry
        )

    def key(self, shape: Shape) -> object:
        return [
            self._weights_key(shape.part),
            [shape.rows, shape.slots],
            [self._profile.device, *self._profile.target],
            repr(sorted(self.properties(shape).items())),
        ]

    def _weights_key(self, part: str) -> object:
        graphs = self._graphs
        graphs.check_present()
        # A blob holds offsets into this file, and would silently accept other weights.
        weights = self._store.content_hash(graphs.weights(part))
        return [graphs.folder.name, weights]  # the name covers the form and OpenVINO's version

    def _options(self, shape: Shape) -> Properties:
        """NPUW leaves the weights out of a folded model's blob, and reads them from this path.

        It takes that as UTF-8, on Windows too.
        """
        return {"WEIGHTS_PATH": str(self._graphs.weights(shape.part)), **self.properties(shape)}

    def _build(self, shape: Shape, folder: Path) -> None:
        began, blob, graphs = time.perf_counter(), io.BytesIO(), self._graphs
        if shape.part not in self._read:
            weights = _mapped_at(graphs.weights(shape.part), _ADDRESSES[shape.part])
            graph = graphs.graph(shape.part).read_bytes()
            model = CORE.read_model(graph, ov.Tensor(weights, shared_memory=True))
            self._read[shape.part] = model, weights.ctypes.data
        model, address = self._read[shape.part]
        # In one bank, weights at the same address are taken to be the same.
        bank = digest([self._weights_key(shape.part), address])
        options = {**self._options(shape), "NPUW_WEIGHTS_BANK": bank}
        try:
            pinned = graphs.pin(model.clone(), shape)
            CORE.compile_model(pinned, self._profile.device, options).export_model(blob)
        except RuntimeError as error:
            raise DeviceUnavailable(
                f"The {self._profile.label} cannot compile {shape}: {cause_of(error)}"
            ) from error
        (folder / _BLOB).write_bytes(blob.getbuffer())
        (folder / _SECONDS).write_text(json.dumps(time.perf_counter() - began), "utf-8")


@cache
def _mapped_at(file: Path, address: int) -> np.ndarray:
    """Maps ``file`` at ``address`` if that is free, which Python's ``mmap`` cannot ask for."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        if sys.platform == "win32":
            import msvcrt
            from ctypes import c_uint32

            kernel = ctypes.windll.kernel32
            create, view = kernel.CreateFileMappingW, kernel.MapViewOfFileEx
            create.argtypes = c_void_p, c_void_p, c_uint32, c_uint32, c_uint32, c_void_p
            view.argtypes = c_void_p, c_uint32, c_uint32, c_uint32, c_size_t, c_void_p
            create.restype = view.restype = c_void_p
            page_readonly, file_map_read = 2, 4
            mapping = create(msvcrt.get_osfhandle(stream.fileno()), None, page_readonly, 0, 0, None)
            start = view(mapping, file_map_read, 0, 0, 0, address)
        else:
            view = ctypes.CDLL(None).mmap
            view.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_size_t
            view.restype = c_void_p
            start = view(address, size, mmap.PROT_READ, mmap.MAP_PRIVATE, stream.fileno(), 0)
    if start != address:
        return np.memmap(file, np.uint8, "c")
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
