"""Compiles and checks the models of one window, in a child process: a device can abort it."""

import logging
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipeline.config import Config
from pipeline.device.call_out import cpu_executor
from pipeline.device.compiler import Compiler, DamagedBlob
from pipeline.device.cpu import cpu_profile
from pipeline.device.executor import Executor
from pipeline.device.inline import InlineExecutor
from pipeline.device.profile import Profile
from pipeline.device.self_check import Verdict, self_check
from pipeline.device.shapes import Shapes
from pipeline.errors import DeviceUnavailable, PipelineError, StorageError
from pipeline.graph.retro_file import read_retrofit
from pipeline.graph.static import Graphs, Shape, cause_of
from pipeline.sources import ModelFiles
from pipeline.store import Store

log = logging.getLogger(__name__)

_CPU_PREFILL_ROWS = 32

# The child sends log lines, and then a verdict, an error, or None if no check was asked for.
Message = str | Verdict | PipelineError | None


class Interrupted(DeviceUnavailable):
    """The child was killed or ran out of memory. This is not cached, as a retry may succeed."""


@dataclass(frozen=True)
class Job:
    files: ModelFiles
    graphs: Graphs
    profile: Profile
    shapes: Shapes
    cache_dir: Path
    extend_context: bool
    checks: bool
    retrieval: Path | None

    def models(self, window: int) -> list[Shape]:
        """The output head, which all windows share, and this window's bodies."""
        return [Shape(self.shapes.decode_rows), *self.shapes.models(window)]


def main(job_file: str, report: int) -> None:
    job, window = pickle.loads(Path(job_file).read_bytes())
    with os.fdopen(report, "wb", buffering=0) as pipe:
        send = partial(pickle.dump, file=pipe)
        logger = logging.getLogger("pipeline")
        logger.setLevel(logging.INFO)
        logger.addHandler(_Forwarder(send))
        try:
            try:
                send(_bring_up(job, window))
            except DamagedBlob as error:
                log.info("%s", error)
                send(_bring_up(job, window))
        except (StorageError, DeviceUnavailable) as error:
            send(error)
        except (PipelineError, RuntimeError, MemoryError) as error:
            cause = f"The {job.profile.label} cannot run {job.files.name}: {cause_of(error)}"
            send((Interrupted if isinstance(error, MemoryError) else DeviceUnavailable)(cause))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record.getMessage())


def _bring_up(job: Job, window: int) -> Verdict | None:
    store, label = Store(job.cache_dir), job.profile.label
    compiler = Compiler(job.files.name, job.graphs, job.profile, store, job.shapes)
    if missing := [shape for shape in job.models(window) if not compiler.find(shape)]:
        log.info("Compiling for the %s. This happens once, and can take minutes.", label)
    for number, shape in enumerate(missing, 1):
        log.info("Compiling %d of %d...", number, len(missing))
        compiler.compile(shape)
    if not job.checks:
        return None

    def cpu() -> Executor:
        config = Config(
            job.files.folder,
            max_context=min(window, job.shapes.max_context),
            prefill_rows=_CPU_PREFILL_ROWS,
            kv=job.graphs.kv,
            extend_context=job.extend_context,
            retrieval=job.retrieval,
        )
        profile = cpu_profile({"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}, beside_npu=True)
        return cpu_executor(config, store, job.files, profile)

    log.info("Checking the %s against the CPU (once)...", label)
    alone = replace(job.shapes, windows=(window,))
    retrofit = read_retrofit(job.retrieval) if job.retrieval else None
    device = partial(InlineExecutor, job.graphs, job.profile, alone, compiler.load, retrofit)
    return self_check(job.shapes, window, job.files.text_config["vocab_size"], cpu, device)
