"""The NPU's windows, which become ready one after another: all but the first in the background."""

import json
import logging
import pickle
import subprocess
import tempfile
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from pipeline.children import child_process
from pipeline.config import Config
from pipeline.device import bring_up
from pipeline.device.compiler import Compiler, DamagedBlob
from pipeline.device.executor import explaining
from pipeline.device.inline import InlineExecutor
from pipeline.device.memory import Memory
from pipeline.device.profile import Profile, Role
from pipeline.device.self_check import LOGIT_TOLERANCE, ROW_TOLERANCE, Verdict
from pipeline.device.shapes import choose_shapes
from pipeline.errors import DeviceUnavailable, PipelineError
from pipeline.graph.retro_file import Retrofit
from pipeline.graph.static import Graphs, Shape
from pipeline.sources import ModelFiles
from pipeline.sources.hub import is_hub_id
from pipeline.store import Store

log = logging.getLogger(__name__)

_TRY_AGAIN = "To try again, run static-llm doctor with the same options."
_KILL_SIGNALS = (1, 2, 9, 15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM


@dataclass
class Progress:
    """How far a ladder has come. It holds no model, so it may outlive the pipeline."""

    passed: dict[int, Verdict | None] = field(default_factory=dict)  # by window. None: unchecked.
    failure: str | None = None

    @property
    def verdict(self) -> Verdict | None:
        """The largest errors in the windows that have passed."""
        if not (found := list(filter(None, list(self.passed.values())))):
            return None
        return Verdict(max(v.logit_error for v in found), max(v.row_error for v in found), None)


class Ladder:
    """Compiles, checks and loads the windows, smallest first, until one fails.

    If the smallest fails, the constructor raises.
    """

    def __init__(
        self,
        config: Config,
        store: Store,
        files: ModelFiles,
        profile: Profile,
        retrofit: Retrofit | None,
    ) -> None:
        graphs = Graphs.of(files, profile.form, config.kv, store, config.extend_context, retrofit)
        _check_weights(files, graphs, profile)
        # What is free now changes from run to run, and other shapes would mean another compile.
        total = Memory.now().total
        shapes = choose_shapes(graphs, profile, config, Memory(total, available=total // 2))
        self._config, self._store, self._windows = config, store, shapes.windows
        self._job = bring_up.Job(
            files,
            graphs,
            profile,
            shapes,
            store.root,
            config.extend_context,
            bool(config.self_check),
            retrofit.file.parent if retrofit else None,
        )
        self._compiler = Compiler(files.name, graphs, profile, store, shapes)
        self.executor = InlineExecutor(graphs, profile, shapes, self._compiler.load, retrofit)
        self.progress = Progress()
        self._loaded = 0  # the largest window
        self._changed = threading.Condition()
        self._child: subprocess.Popen[bytes] | None = None
        self._is_closed, self._awaited = False, 0
        try:
            self._open_first()
        except DamagedBlob as error:
            log.info("%s", error)
            self._open_first()
        self._climb(may_compile=False)
        if self.is_pending:
            log.info(
                "The windows above %s tokens compile meanwhile.", f"{max(self.progress.passed):,}"
            )
            threading.Thread(target=self._climb, args=[True], name="compile", daemon=True).start()

    @property
    def is_pending(self) -> bool:
        """Whether a larger window is still being compiled or checked."""
        has_stopped = self.progress.failure or self._is_closed
        return not has_stopped and len(self.progress.passed) < len(self._windows)

    def reach(self, tokens: int) -> int:
        """Loads the passed windows that ``tokens`` need. Returns the largest that is loaded."""
        for window in list(self.progress.passed):
            if self._loaded < min(tokens, window):
                try:
                    self._load(window)
                except DeviceUnavailable as error:
                    self.close()
                    self.progress.failure = str(error)
                    self.progress.passed = {
                        w: self.progress.passed[w] for w in self._windows if w < window
                    }
                    break
        return self._loaded

    def wait(self, tokens: int, seconds: float | None = None) -> None:
        """Until the windows for so many tokens have passed, or one has failed."""
        with self._changed:
            while self.is_pending and max(self.progress.passed) < tokens:
                if (window := self._windows[len(self.progress.passed)]) != self._awaited:
                    log.info("Compiling the window of %s...", f"{window:,}")
                self._awaited = window
                if not self._changed.wait(seconds):
                    return

    def report(self) -> dict[str, Any]:
        """JSON data, with each window that has passed."""
        job, compiler = self._job, self._compiler

        def model(shape: Shape, verdict: Verdict | None) -> dict[str, Any]:
            call = verdict and verdict.call_seconds.get(str(shape.rows))
            return asdict(shape) | {
                "compile_seconds": compiler.seconds(shape),
                "call_seconds": call,
            }

        windows = [
            {
                "window": window,
                "logit_error": verdict and verdict.logit_error,
                "row_error": verdict and verdict.row_error,
                "models": [model(shape, verdict) for shape in job.shapes.models(window)],
            }
            for window, verdict in list(self.progress.passed.items())
        ]
        geometry = job.graphs.geometry
        properties = {role: job.profile.properties(role, geometry) for role in get_args(Role)}
        return {"windows": windows, "properties": properties}

    def close(self) -> None:
        """Stops compiling. A later start goes on from the models that are finished."""
        with self._changed:
            self._is_closed = True
            if self._child:
                self._child.kill()
            self._changed.notify_all()

    def _open_first(self) -> None:
        first = self._windows[0]
        if not self._recall(first):
            self._bring_up(first)
        self._load(first)

    def _load(self, window: int) -> None:
        job = self._job
        with explaining(f"The {job.profile.label} cannot run {job.files.name}"):
            self.executor.load(start=window - 1)
        self._loaded = window

    def _climb(self, may_compile: bool) -> None:
        try:
            while self.is_pending:
                if not self._recall(window := self._windows[len(self.progress.passed)]):
                    if not may_compile:
                        return
                    self._bring_up(window)
        except Exception as error:  # whoever waits must learn of it
            with self._changed:
                self.progress.failure = self.progress.failure if self._is_closed else str(error)
                self._changed.notify_all()

    def _recall(self, window: int) -> bool:
        """Whether the disk cache shows that the window has passed.

        Failures are cached too, or "auto" would spend minutes on the same one at every start.
        """
        config, store = self._config, self._store
        if failure := store.recall("verdicts", self._failure_key(window)):
            if config.device == "auto" and config.self_check != "again":
                raise DeviceUnavailable(f"{failure.decode().rstrip('.')}. {_TRY_AGAIN}")
            store.forget("verdicts", self._failure_key(window))
        if config.self_check == "again" or not (key := self._verdict_key(window)):
            return False
        known = store.recall("verdicts", key) if config.self_check else None
        if known or not config.self_check:
            self._settle(window, Verdict(**json.loads(known)) if known else None)
        return window in self.progress.passed

    def _bring_up(self, window: int) -> None:
        job, store = self._job, self._store
        label = f"{job.files.name}: {job.profile.label}, window of {window}"
        try:
            verdict = self._run_child(window)
        except DeviceUnavailable as error:
            if not (self._is_closed or isinstance(error, bring_up.Interrupted)):
                key = self._failure_key(window)
                store.remember("verdicts", key, str(error).encode, label=f"{label}: failed")
            raise
        if verdict and (key := self._verdict_key(window)):
            store.forget("verdicts", key)
            text = json.dumps(asdict(verdict))
            store.remember("verdicts", key, text.encode, label=f"{label}: self-check")
        self._settle(window, verdict)

    def _settle(self, window: int, verdict: Verdict | None) -> None:
        if verdict and verdict.failure:
            raise DeviceUnavailable(
                f"The {self._job.profile.label} failed its self-check with {self._job.files.name}: "
                f"{verdict.failure}. Update the driver. {_TRY_AGAIN}"
            )
        with self._changed:
            if not self._is_closed:
                self.progress.passed[window] = verdict
            self._changed.notify_all()

    def _run_child(self, window: int) -> Verdict | None:
        in_background = window != self._windows[0]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (job_file := Path(folder, "job")).write_bytes(pickle.dumps((self._job, window)))
            with child_process(bring_up.main, str(job_file), in_background=in_background) as child:
                assert child.stdout is not None
                self._child = child
                if self._is_closed:
                    child.kill()
                try:
                    while isinstance(message := pickle.load(child.stdout), str):
                        log.log(logging.DEBUG if in_background else logging.INFO, "%s", message)
                except EOFError, pickle.UnpicklingError:
                    was_killed = -child.wait() in _KILL_SIGNALS
                    kind = bring_up.Interrupted if was_killed else DeviceUnavailable
                    message = kind(
                        f"The compiler or the driver of the {self._job.profile.label} crashed "
                        f"(status {child.wait()}) in the window of {window:,}."
                    )
        if isinstance(message, PipelineError):
            raise message
        return message

    def _failure_key(self, window: int) -> object:
        return ["failure", self._job.checks, *map(self._compiler.key, self._job.models(window))]

    def _verdict_key(self, window: int) -> object:
        """Includes the hashes of the window's blobs. None if one is missing."""
        blobs = list(filter(None, map(self._compiler.find, models := self._job.models(window))))
        if len(blobs) < len(models):
            return None
        hashes = list(map(self._store.content_hash, blobs))
        room = min(window, self._job.shapes.max_context)
        return [self._failure_key(window), hashes, room, LOGIT_TOLERANCE, ROW_TOLERANCE]


def _check_weights(files: ModelFiles, graphs: Graphs, profile: Profile) -> None:
    found, allowed = graphs.geometry.weight_formats, profile.weight_formats
    if allowed is None or (len(found) == 1 and found[0] in allowed):
        return
    origin = str(files.config.get("_name_or_path"))
    formats = " mixed with ".join(map(str, found))
    weights = "int4" if found[0].dtype in ("int4", "nf4") else "int8"
    raise DeviceUnavailable(
        f"The weights of {files.name} are {formats}, and the {profile.device} needs one symmetric "
        "format: int4 in groups of 128, int4 or int8 per channel, or from Lunar Lake on nf4 per "
        "channel. Export the original checkpoint, and use it as the model from then on: "
        f"static-llm doctor --compile --device {profile.device} --weights {weights} "
        f"--model {origin if '/' in origin and is_hub_id(origin) else 'CHECKPOINT'}"
    )
