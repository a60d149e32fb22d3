"""Compiles one fixed shape of a model when it is first needed, or loads it from the disk cache."""

import io
import logging
from pathlib import Path

import numpy as np
import openvino as ov

from pipeline.errors import DeviceUnavailable, StorageError
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.runtime.pages import release_pages
from pipeline.runtime.profile import Profile, Properties, Role
from pipeline.store import Store

log = logging.getLogger(__name__)


class DamagedBlob(DeviceUnavailable):
    """The plugin refused a blob, which has since been taken out of the cache."""


class Compiler:
    def __init__(self, name: str, graphs: Graphs, profile: Profile, store: Store) -> None:
        self._name = name
        self._graphs = graphs
        self._profile = profile
        self._store = store
        self._core = core_with(profile.helpers)

    def load(self, shape: Shape, role: Role) -> ov.CompiledModel:
        try:
            return self._compile_or_import(shape, role)
        except DamagedBlob as error:
            log.info("%s", error)
            return self._compile_or_import(shape, role)

    def _compile_or_import(self, shape: Shape, role: Role) -> ov.CompiledModel:
        profile, fresh = self._profile, []

        def build(folder: Path) -> None:
            log.info("Compiling %s for the %s (once)...", shape, profile.label)
            properties = self._properties(shape, role, batch=folder.name)
            try:
                model = self._graphs.pinned(self._core, shape)
                fresh.append(self._core.compile_model(model, profile.device, properties))
            except RuntimeError as error:
                raise self._cannot_compile(shape, cause_of(error)) from error
            write_blob(fresh[0], folder, shape)

        key, label = self._key(shape, role), f"{self._name}: {shape}"
        folder = self._store.fetch("compiled", key, build, label=label)
        return fresh[0] if fresh else self._import(folder, shape, role)

    def _import(self, folder: Path, shape: Shape, role: Role) -> ov.CompiledModel:
        properties = self._properties(shape, role, batch=folder.name)
        try:
            return self._import_file(blob_file(folder, shape), properties)
        except (RuntimeError, FileNotFoundError) as error:
            cause = cause_of(error)
        self._store.remove(folder)  # only now is the file unmapped, which Windows insists on
        raise DamagedBlob(
            f"The {self._profile.label} cannot load the compiled model for {shape}: {cause}"
        )

    def _import_file(self, file: Path, properties: Properties) -> ov.CompiledModel:
        """A blob has grouped int4 weights in it. Given bytes, the CPU plugin would keep a copy."""
        blob = ov.Tensor(np.memmap(file, np.uint8, mode="c"), shared_memory=True)
        compiled = self._core.import_model(blob, self._profile.device, properties)
        release_pages(file)
        return ov.CompiledModel(compiled, weights=blob)  # which keeps the mapping alive

    def _properties(self, shape: Shape, role: Role, batch: str) -> Properties:
        return {
            **self._profile.blob_properties(self._graphs.weights(shape), batch),
            **self._profile.properties(role, self._graphs.geometry),
        }

    def _key(self, shape: Shape, role: Role) -> object:
        graphs, profile = self._graphs, self._profile
        if not graphs.weights(shape).exists():
            raise StorageError(
                f"{graphs.folder} has been removed from the cache while it was in use. "
                "Start again, and it will be rebuilt."
            )
        return [
            graphs.folder.name,  # stands for the model, the form and OpenVINO's version
            # A blob holds offsets into this file, and would accept any other without a word.
            self._store.content_hash(graphs.weights(shape)),
            [shape.rows, shape.window],
            [profile.device, *profile.target],
            repr(sorted(profile.properties(role, graphs.geometry).items())),
        ]

    def _cannot_compile(self, shape: Shape, cause: str) -> DeviceUnavailable:
        return DeviceUnavailable(f"The {self._profile.label} cannot compile {shape}: {cause}")


def core_with(plugins: Properties) -> ov.Core:
    core = ov.Core()
    for device, properties in plugins.items():
        core.set_property(device, properties)
    return core


def blob_file(folder: Path, shape: Shape) -> Path:
    return folder / f"{shape.rows}-{shape.window or 'head'}.blob"


def write_blob(compiled: ov.CompiledModel, folder: Path, shape: Shape) -> None:
    blob = io.BytesIO()
    compiled.export_model(blob)
    blob_file(folder, shape).write_bytes(blob.getbuffer())
