"""Compiles one fixed shape of a model, or loads it from the disk cache."""

import io
import logging
from pathlib import Path

import openvino as ov

from pipeline.errors import DeviceUnavailable
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.runtime.profile import Profile, Role
from pipeline.store import Store

log = logging.getLogger(__name__)

_BLOB = "model.blob"


class Compiler:
    def __init__(self, name: str, graphs: Graphs, profile: Profile, store: Store) -> None:
        self._name = name
        self._graphs = graphs
        self._profile = profile
        self._store = store
        self._core = ov.Core()

    def load(self, shape: Shape, role: Role) -> ov.CompiledModel:
        device = self._profile.device
        properties = {
            "CACHE_MODE": "OPTIMIZE_SIZE",  # blobs refer to the weights instead of holding them
            "ENABLE_WEIGHTLESS": True,
            "WEIGHTS_PATH": str(self._graphs.weights(shape)),
            **self._profile.properties(role, self._graphs.geometry),
        }
        fresh = []

        def build(folder: Path) -> None:
            log.info("Compiling %s for the %s (once)...", shape, self._profile.label)
            model = self._graphs.pinned(self._core, shape)
            fresh.append(self._core.compile_model(model, device, properties))
            blob = io.BytesIO()
            fresh[0].export_model(blob)
            (folder / _BLOB).write_bytes(blob.getbuffer())

        key = [self._graphs.folder.name, shape.rows, shape.window, device, repr(properties)]
        try:
            folder = self._store.fetch("compiled", key, build, label=f"{self._name}: {shape}")
            if fresh:
                return fresh[0]
            return self._core.import_model((folder / _BLOB).read_bytes(), device, properties)
        except RuntimeError as error:
            raise DeviceUnavailable(
                f"The {self._profile.label} cannot compile {shape}: {cause_of(error)}"
            ) from error
