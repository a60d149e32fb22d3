"""Compiles every shape of a pipeline ahead of its use, in one child process.

A child, because the NPU's compiler can abort. Only one, because the plugin tells weights apart by
the addresses that they had when they were compiled: blobs share them only if they come from one
reading of the model, and blobs from different readings must never meet in one bank.
"""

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
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.runtime.compiler import Compiler, blob_file, core_with, write_blob
from pipeline.runtime.profile import Profile, Properties, Role
from pipeline.runtime.shapes import Shapes
from pipeline.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    graphs: Graphs
    device: str
    helpers: Properties
    shapes: dict[Shape, Properties]
    folder: Path


class BatchCompiler(Compiler):
    def __init__(
        self, name: str, graphs: Graphs, profile: Profile, store: Store, shapes: Shapes
    ) -> None:
        super().__init__(name, graphs, profile, store)
        self._roles = {shape: shapes.role(shape) for shape in (shapes.head, *shapes.bodies)}
        self.key = [self._key(shape, role) for shape, role in self._roles.items()]
        self.label = f"{name}: {profile.label}, windows of {' / '.join(map(str, shapes.windows))}"

    def compile(self) -> list[Path]:
        """Returns the blobs, which are made if the cache lacks them."""
        return [blob_file(self._folder, shape) for shape in self._roles]

    def load(self, shape: Shape, role: Role) -> ov.CompiledModel:
        return self._import(self._folder, shape, role)

    def _import_file(self, file: Path, properties: Properties) -> ov.CompiledModel:
        """Not mapped: one damaged blob takes its whole folder, which Windows would then keep."""
        return self._core.import_model(file.read_bytes(), self._profile.device, properties)

    @cached_property
    def _folder(self) -> Path:
        return self._store.fetch("compiled", self.key, self._build, label=self.label)

    def _build(self, folder: Path) -> None:
        profile = self._profile
        # The store never gives two builds a folder of the same name.
        shapes = {s: self._properties(s, role, folder.name) for s, role in self._roles.items()}
        job = folder / "job"
        job.write_bytes(
            pickle.dumps(_Job(self._graphs, profile.device, profile.helpers, shapes, folder))
        )
        log.info("Compiling for the %s. This happens once, and can take minutes.", profile.label)
        with child_process(main, str(job)) as child:
            for number, shape in enumerate(shapes, 1):
                log.info("Compiling %d of %d: %s...", number, len(shapes), shape)
                self._await(child, shape)
        job.unlink()

    def _await(self, child: "subprocess.Popen[bytes]", shape: Shape) -> None:
        assert child.stdout is not None
        if not (line := child.stdout.readline()):
            raise self._cannot_compile(shape, f"the compiler crashed (status {child.wait()}).")
        error_number, cause = json.loads(line)
        if error_number:
            raise OSError(error_number, cause)  # the store explains these
        if cause:
            raise self._cannot_compile(shape, cause)


def main(job_file: str, report: int) -> None:
    """Reports a line for each shape."""
    job: _Job = pickle.loads(Path(job_file).read_bytes())
    core = core_with(job.helpers)
    models = {part: job.graphs.read(core, part) for part in {shape.part for shape in job.shapes}}
    for shape, properties in job.shapes.items():
        outcome: tuple[int | None, str | None] = None, None
        try:
            model = job.graphs.pin(models[shape.part].clone(), shape)
            write_blob(core.compile_model(model, job.device, properties), job.folder, shape)
        except OSError as error:
            outcome = error.errno, error.strerror
        except RuntimeError as error:
            outcome = None, cause_of(error)
        os.write(report, json.dumps(outcome).encode() + b"\n")
