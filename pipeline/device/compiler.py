"""Compiles every shape of a pipeline ahead of its use, in one child process, into the disk cache.

A child, because the NPU's compiler can abort. Only one, because the plugin tells weights apart by
the addresses that they had when they were compiled: blobs share them only if they come from one
reading of the model, and blobs from different readings must never meet in one bank.
"""

import io
import json
import logging
import os
import pickle
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import openvino as ov

from pipeline.children import child_process
from pipeline.config import Properties
from pipeline.core import CORE
from pipeline.device.inline import roles_of
from pipeline.device.profile import Profile
from pipeline.device.shapes import Shapes
from pipeline.errors import DeviceUnavailable
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.store import Store

log = logging.getLogger(__name__)


class DamagedBlob(DeviceUnavailable):
    """The plugin refused a blob, which has since been taken out of the cache."""


@dataclass(frozen=True)
class _Job:
    graphs: Graphs
    device: str
    helpers: Properties
    shapes: dict[Shape, Properties]
    folder: Path


class Compiler:
    def __init__(
        self, name: str, graphs: Graphs, profile: Profile, store: Store, shapes: Shapes
    ) -> None:
        self._graphs, self._profile, self._store = graphs, profile, store
        _set_up(profile.helpers)
        self._roles = roles_of(shapes)
        self.key = [self._key(shape) for shape in self._roles]
        self.label = f"{name}: {profile.label}, windows of {' / '.join(map(str, shapes.windows))}"

    def compile(self) -> list[Path]:
        """Returns the blobs, which are made if the cache lacks them."""
        return [_blob_file(self._folder, shape) for shape in self._roles]

    def load(self, shape: Shape) -> ov.CompiledModel:
        folder = self._folder
        try:
            # Not mapped: one damaged blob takes its whole folder, which Windows would then keep.
            blob = _blob_file(folder, shape).read_bytes()
            return CORE.import_model(blob, self._profile.device, self._properties(shape, folder))
        except (RuntimeError, FileNotFoundError) as error:
            self._store.forget("compiled", self.key)
            raise DamagedBlob(
                f"The {self._profile.label} cannot load the compiled model for {shape}: "
                f"{cause_of(error)}"
            ) from error

    @cached_property
    def _folder(self) -> Path:
        return self._store.fetch("compiled", self.key, self._build, label=self.label)

    def _build(self, folder: Path) -> None:
        profile = self._profile
        shapes = {shape: self._properties(shape, folder) for shape in self._roles}
        job = folder / "job"
        job.write_bytes(
            pickle.dumps(_Job(self._graphs, profile.device, profile.helpers, shapes, folder))
        )
        log.info("Compiling for the %s. This happens once, and can take minutes.", profile.label)
        with child_process(main, str(job)) as child:
            for number, shape in enumerate(shapes, 1):
                log.info("Compiling %d of %d...", number, len(shapes))
                self._await(child, shape)
        job.unlink()

    def _await(self, child: subprocess.Popen[bytes], shape: Shape) -> None:
        assert child.stdout is not None
        if line := child.stdout.readline():
            error_number, cause = json.loads(line)
        else:
            error_number, cause = None, f"the compiler crashed (status {child.wait()})."
        if error_number:
            raise OSError(error_number, cause)  # the store explains these
        if cause:
            raise DeviceUnavailable(f"The {self._profile.label} cannot compile {shape}: {cause}")

    def _properties(self, shape: Shape, folder: Path) -> Properties:
        """NPUW leaves the weights out of a folded model's blob, and finds them by these."""
        return {
            "WEIGHTS_PATH": str(self._graphs.weights(shape.part)),
            "NPUW_WEIGHTS_BANK": folder.name,  # the store never gives two builds the same name
            **self._profile.properties(self._roles[shape], self._graphs.geometry),
        }

    def _key(self, shape: Shape) -> object:
        graphs, profile = self._graphs, self._profile
        graphs.check_present()
        return [
            graphs.folder.name,  # stands for the model, the form and OpenVINO's version
            # A blob holds offsets into this file, and would accept any other without a word.
            self._store.content_hash(graphs.weights(shape.part)),
            [shape.rows, shape.window],
            [profile.device, *profile.target],
            repr(sorted(profile.properties(self._roles[shape], graphs.geometry).items())),
        ]


def _blob_file(folder: Path, shape: Shape) -> Path:
    return folder / f"{shape.rows}-{shape.window or 'head'}.blob"


def main(job_file: str, report: int) -> None:
    """Reports a line for each shape."""
    job: _Job = pickle.loads(Path(job_file).read_bytes())
    _set_up(job.helpers)
    parts = {shape.part for shape in job.shapes}
    models = {part: CORE.read_model(job.graphs.graph(part)) for part in parts}
    for shape, properties in job.shapes.items():
        outcome: tuple[int | None, str | None] = None, None
        try:
            model, blob = job.graphs.pin(models[shape.part].clone(), shape), io.BytesIO()
            CORE.compile_model(model, job.device, properties).export_model(blob)
            _blob_file(job.folder, shape).write_bytes(blob.getbuffer())
        except OSError as error:
            outcome = error.errno, error.strerror
        except RuntimeError as error:
            outcome = None, cause_of(error)
        os.write(report, json.dumps(outcome).encode() + b"\n")


def _set_up(plugins: Properties) -> None:
    for device, properties in plugins.items():
        CORE.set_property(device, properties)
